"""Opens reports in headless Chromium: check_in_browser.py COULOIR OUTPUT_DIRECTORY.

The screenshots stay in the directory, to be looked at.
"""

import pickle
import struct
import subprocess
import sys
import zlib
from html.parser import HTMLParser
from pathlib import Path

MARKUP = "</pre></title><script>document.title='run'</script><img src=x>&amp;"
BERT = Path(__file__).parents[2] / "benches/traces/bert_serve.csv.gz"


class Document(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def chromium(page, *flags):
    profile = f"--user-data-dir={page.parent / 'profile'}"
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", profile, offline, *flags]
    return subprocess.run([*command, page.as_uri()], check=True, capture_output=True, timeout=90).stdout


def background(page, scheme):
    """Takes a screenshot, and returns the red of its first pixel, which no PNG filter alters."""
    picture = page.with_suffix(f".{scheme}.png")
    setting = f"--blink-settings=preferredColorScheme={['dark', 'light'].index(scheme)}"
    chromium(page, setting, "--hide-scrollbars", "--window-size=1000,2300", f"--screenshot={picture}")
    png, offset, pixels = picture.read_bytes(), 8, b""
    while offset < len(png):
        length, kind = struct.unpack_from(">I4s", png, offset)
        if kind == b"IDAT":
            pixels += png[offset + 8 : offset + 8 + length]
        offset += length + 12
    return zlib.decompress(pixels)[1]


def report(couloir, trace, page, headline):
    subprocess.run([couloir, "report", trace, "-o", page], check=True)
    document = Document(chromium(page, "--dump-dom").decode())
    assert not {"script", "img", "iframe", "object"} & set(document.tags)
    assert [value for name, value in document.attributes if name in ("src", "href")] == ["data:,"]
    assert headline in document.text
    assert background(page, "light") > 240
    assert background(page, "dark") < 40
    return document


def snapshot_with_markup(path):
    frames = [{"name": MARKUP, "filename": MARKUP + ".py", "line": 1}]
    sizes = [("segment_alloc", 20 << 20), ("alloc", 3 << 20), ("oom", 30 << 20)]
    history = [{"action": action, "addr": 0, "size": size, "frames": frames} for action, size in sizes]
    path.write_bytes(pickle.dumps({"segments": [], "device_traces": [history]}))
    return path


def main(couloir, directory):
    directory.mkdir(parents=True, exist_ok=True)
    # The timeline, and a map for each of six allocators.
    assert report(couloir, BERT, directory / "trace.html", "couloir fits it in").tags.count("svg") == 7
    snapshot = snapshot_with_markup(directory / "<img src=x>.pickle")
    document = report(couloir, snapshot, directory / "snapshot.html", "Out of memory because too much was live")
    assert document.tags.count("svg") == 8
    # In the stacks of the failed request and of the holder.
    assert document.text.count(f"{MARKUP}  {MARKUP}.py:1") == 2
    assert snapshot.name in document.text


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
