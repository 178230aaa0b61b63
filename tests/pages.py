"""Reads an HTML report as a browser would."""

import re
from html.parser import HTMLParser

UNDRAWN = "could not be drawn"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(re.sub(r"<style>.*?</style>", "", html, count=1, flags=re.S))
        self.text = "".join(self.texts)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def find(self, name, kind=None):
        return [each for tag, each in self.elements if tag == name and kind in (None, each.get("class"))]

    def stretches(self, kind):
        """The (left, right) of the timeline's boxes of one kind, in thousandths of the operation's time."""
        boxes = re.findall(r"M([\d.]+) [\d.]+h([\d.]+)", "".join(path["d"] for path in self.find("path", kind)))
        return [(round(float(left)), round(float(left) + float(width))) for left, width in boxes]
