import django
from django.conf import settings
from django.db import connection, models
from django.template import Context, Engine

settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
)
django.setup()


class Item(models.Model):
    name = models.TextField()

    class Meta:
        app_label = "shop"


def use():
    with connection.schema_editor() as editor:
        editor.create_model(Item)
    Item.objects.create(name="<tea>")
    page = Engine().from_string("{% for it in items %}{{ it.name }}{% endfor %}")
    return {"page": page.render(Context({"items": Item.objects.all()}))}
