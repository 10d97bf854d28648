from loguru import logger

lines = []
logger.add(lines.append, format="{level} {extra} {message}", enqueue=True)


def use():
    with logger.contextualize(user="Ada"):
        logger.warning("low stock")
    logger.complete()
    return {"lines": [str(each) for each in lines]}
