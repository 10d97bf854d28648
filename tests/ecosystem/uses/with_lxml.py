from lxml import etree

NAMES = etree.XPath("//item/@name")


def use():
    return {"names": NAMES(etree.fromstring("<shop><item name='tea'/><item name='é'/></shop>"))}
