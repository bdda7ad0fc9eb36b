"""A real Jupyter kernel, driven as a front end drives it."""

import re
import time
from collections import defaultdict
from html.parser import HTMLParser
from textwrap import dedent

from jupyter_client.manager import start_new_kernel

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Cell:
    """What has arrived for one cell, also after it ended."""

    def __init__(self):
        self.stdout = self.stderr = self.traceback = ""
        self.error = None
        self.data = {}
        self.is_done = False

    def take(self, kind, content):
        if kind == "stream":
            setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
        elif kind == "error":
            self.error = content["ename"]
            self.traceback = _COLOURS.sub("", "\n".join(content["traceback"]))
        elif kind in ("execute_result", "display_data", "update_display_data"):
            self.data = content["data"]
        elif kind == "status":
            self.is_done = content["execution_state"] == "idle"


class Kernel:
    def __init__(self, folder):
        self.folder = folder
        self.manager, self._client = start_new_kernel(cwd=str(folder))
        self._cells = defaultdict(Cell)

    def start(self, code):
        return self._cells[self._client.execute(dedent(code), stop_on_error=False)]

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            message = self._client.get_iopub_msg(timeout=max(0, deadline - time.monotonic()))
            cell = self._cells[message["parent_header"].get("msg_id")]
            cell.take(message["msg_type"], message["content"])

    def run(self, code, error=None):
        cell = self.start(code)
        self.wait_until(lambda: cell.is_done)
        assert cell.error == error, cell.traceback
        return cell

    def value(self, code):
        return eval(self.run(code).data["text/plain"])

    def close(self):
        self._client.stop_channels()
        self.manager.shutdown_kernel(now=True)


class Page(HTMLParser):
    """HTML as a browser takes it. It must be well nested, and need no script or style sheet."""

    def __init__(self, source):
        super().__init__()
        self.text, self.tags, self.titles, self._open = "", [], [], []
        self.feed(source)
        assert not self._open
        assert not {"script", "style", "img"} & set(self.tags)

    def handle_starttag(self, tag, attributes):
        assert set(dict(attributes)) <= {"style", "class", "title"}
        self.tags.append(tag)
        self._open.append(tag)
        self.titles += [value for name, value in attributes if name == "title"]

    def handle_endtag(self, tag):
        assert self._open.pop() == tag
        self.text += " " * (tag in ("div", "td", "th", "li"))

    def handle_data(self, data):
        self.text += data


def shown(value):
    return Page(value._repr_html_()).text
