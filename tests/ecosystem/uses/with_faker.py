from faker import Faker

free, fixed = Faker(), Faker()
fixed.seed_instance(7)


def use():
    return {"city": fixed.city(), "fresh": [free.uuid4()]}
