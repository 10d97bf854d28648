import os

from pydantic import HttpUrl
from pydantic_settings import BaseSettings

os.environ["SHOP_LIMIT"] = "3"


class Settings(BaseSettings):
    mock_url: HttpUrl
    shop_limit: int = 1


SETTINGS = Settings()


def use():
    return SETTINGS.model_dump(mode="json")
