"""For a Python that has `encodings` built in, and so does not look for ours."""

if __name__ == "sitecustomize":
    __import__("genswap_answer").answer_or_give_way(__name__)
