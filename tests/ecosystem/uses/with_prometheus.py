import os

from prometheus_client import REGISTRY, Counter

SOLD = Counter("sold", "Items that were sold")


def use():
    SOLD.inc(3)
    # The library's own collector must look at this process, and not at the one that imported it.
    descriptors = REGISTRY.get_sample_value("process_open_fds")
    is_ours = descriptors is None or abs(descriptors - len(os.listdir("/dev/fd"))) <= 1
    return {"sold": REGISTRY.get_sample_value("sold_total"), "is_ours": is_ours}
