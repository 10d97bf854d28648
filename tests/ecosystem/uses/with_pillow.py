import io

from PIL import Image, ImageDraw, ImageFilter


def use():
    picture = Image.new("RGB", (64, 32), "white")
    ImageDraw.Draw(picture).text((2, 2), "Tea", "black")
    picture.filter(ImageFilter.BLUR).save(stored := io.BytesIO(), "JPEG")
    return {"histogram": Image.open(stored).convert("L").histogram()}
