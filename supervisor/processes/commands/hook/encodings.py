"""Python imports this first of all, so a swap does not wait for `site` and the `.pth` files."""

if __name__ == "encodings":
    __import__("genswap_answer").answer_or_give_way(__name__)
