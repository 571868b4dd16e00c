"""Where the images that rows name are read from, and what reading them costs."""

import base64
import json
import os
import time
import tracemalloc

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from hack.control_plane import write_credentials
from lorakeet.errors import Failure
from lorakeet_trainer.data import image_download
from lorakeet_trainer.storage.store import StoreUnavailable
from tests.support.hub import hub
from tests.support.pictures import asking, parse, parsing, png, shown, with_pictures
from tests.support.project import jsonl
from tests.support.reading import write
from tests.support.servers import web_server

FETCH = {"images": {"fetch": True}}


def test_a_path_stays_in_the_data_sets_folder(tmp_path):
    root = write(tmp_path, {"out.png": png(9), "set/up.png": png(5), "set/train/b/6.png": png(6)}) / "set"
    (root / "train/in.png").symlink_to(root / "up.png")
    (root / "train/out.png").symlink_to(tmp_path / "out.png")
    os.mkfifo(root / "train/pipe.png")
    inside = ["../up.png", "in.png", str(root / "up.png")]
    outside = ["../../out.png", "..\\..\\out.png", "out.png", str(tmp_path / "out.png"), f"file://{tmp_path}/out.png"]
    outside += ["s3://other/1.png", "pvc://other/1.png"]
    missing = ["b/7.png", "pipe.png", "1.png/2.png", "a" * 300 + ".png"]
    file = with_pictures(root / "train", asking("b\\6.png", *inside, *outside, *missing, "a\0.png"))
    for uri in (root, root / "**/*.jsonl"):
        rows = parse(uri).shown
        assert rows[:4] == ["[6]q|a"] + ["[5]q|a"] * 3
        assert all("is outside the data set's folder" in row for row in rows[4:11])
        assert all("no such image file" in row for row in rows[11:15]) and "control character" in rows[15]
    assert rows[11].startswith("'b/7.png': ") and "is outside" in parse(file).shown[1]


def test_images_beside_the_data_are_no_data(tmp_path):
    files = {"train/metadata.csv": "file_name,q,a\n1.png,q,a\n", "train/1.png": png(1), "test/2.JPG": b""}
    for uri in (write(tmp_path, files), tmp_path / "train/*"):
        result = parse(uri, columns={"prompt": "q", "completion": "a", "images": "file_name"})
        assert result.shown == ["[1]q|a"] and not result.warnings


def test_a_hub_data_set(tmp_path):
    rows = jsonl(
        asking("../pics/1.png", "hf://datasets/org/set/pics/1.png", "1.png", "../../1.png", "hf://org/b/1.png")
    )
    files = {"data/train.jsonl": rows.encode(), "pics/1.png": png(1), "pics/2.png": png(2)}
    with hub(tmp_path, {"org/set": {"main": files}}) as downloads:
        first, second, missing, *outside = parse("hf://org/set/data").shown
    assert first == second == "[1]q|a" and "no such image" in missing and "pics/2.png" not in downloads
    assert all("is outside hf://org/set;" in row for row in outside)


def test_a_data_file_on_the_web(tmp_path, monkeypatch):
    write_credentials(tmp_path, "127.0.0.1", 0)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "tls.crt"))
    monkeypatch.setattr("urllib.request._opener", None)
    rows = jsonl(asking("a b/1.png", "2.png", "../1.png")).encode()
    pages = {"/d/rows.jsonl?sig=hush": (200, {}, rows), "/d/a%20b/1.png?sig=hush": (200, {}, png(1))}
    with web_server(lambda request: pages.get(request.path, (404, {}, b"")), tmp_path) as address:
        found, missing, outside = parse(f"{address}/d/rows.jsonl?sig=hush").shown
        assert found == "[1]q|a" and "no such image" in missing and "is outside" in outside and "hush" not in outside
        pages["/d/2.png?sig=hush"] = (403, {}, b"")
        with pytest.raises(Failure, match=r"/d/2\.png: the server answered 403"):
            parse(f"{address}/d/rows.jsonl?sig=hush")


@pytest.fixture
def web():
    """The address of a server, and the requests that it has had."""
    requests = []
    pages = {
        "/moved.png": (302, {"Location": "/2.png"}, b""),
        "/gone.png": (404, {}, b""),
        "/page.png": (200, {}, b"<html>"),
        "/huge.png": (200, {"Content-Length": 65 << 20}, b""),
        "/down.png": (503, {}, b""),
        "/cut.png": (200, {"Content-Length": 999}, png(1)),
    }

    def respond(request):
        requests.append(request)
        path = request.path.partition("?")[0]
        time.sleep(0.3 * (path == "/9.png"))
        return pages.get(path) or (200, {}, png(int(path[1])))

    with web_server(respond) as address:
        yield address, requests


def test_a_rows_url_is_fetched_only_if_asked_and_its_query_is_never_kept(tmp_path, web):
    address, requests = web
    urls = [f"{address}/{name}.png?sig=hush" for name in (9, 1, 1, "moved", "gone", "page", "huge")]
    rows = asking(*urls, urls[0].replace("//", "//me:hush@"))
    rows.insert(1, {"prompt": "text", "completion": "a"})
    file = with_pictures(tmp_path, rows)
    refused = parse(file).shown[0]
    assert "`images.fetch`" in refused and "hush" not in refused and not requests
    result = parse(file, **FETCH)
    assert result.shown[:5] == ["[9]q|a", "text|a", "[1]q|a", "[1]q|a", "[2]q|a"]
    for row, cause in zip(result.shown[5:], ["answered 404", "no format", "64 MiB", "has a login"], strict=True):
        assert cause in row
    assert "hush" not in json.dumps([result.shown, result.columns]) and result.columns[0]["image"].endswith("/9.png")
    assert [request.path for request in requests].count("/1.png?sig=hush") == 1
    assert not any("Authorization" in request.headers for request in requests)


@pytest.mark.parametrize("name", ["down", "cut", "9"])
def test_an_outage_is_no_bad_row(tmp_path, web, monkeypatch, name):
    monkeypatch.setattr(image_download, "SILENCE_SECONDS", 0.1)
    with pytest.raises(StoreUnavailable, match=f"/{name}.png") as caught:
        parse(with_pictures(tmp_path, asking(f"{web[0]}/{name}.png?sig=hush")), onInvalid="skip", **FETCH)
    assert "hush" not in str(caught.value)


def test_rows_come_before_a_later_fault_in_their_file(tmp_path, web):
    file = write(tmp_path, {"rows.json": json.dumps(asking(f"{web[0]}/9.png"))[:-1] + ", }"}) / "rows.json"
    rows = parsing(file, **FETCH).rows()
    assert shown(next(rows)[2]) == "[9]q|a"
    with pytest.raises(Failure, match="not valid JSON"):
        next(rows)


@pytest.mark.parametrize("form", ["jsonl", "json", "csv"])
def test_an_image_does_not_count_towards_a_rows_limit(tmp_path, form):
    url = "data:image/png;base64," + base64.b64encode(png(1) + bytes(7 << 20)).decode()
    rows = asking(url, None)
    text = {"jsonl": jsonl(rows), "json": json.dumps(rows), "csv": f'prompt,completion,image\nq,a,"{url}"\nq,a,\n'}
    assert parse(write(tmp_path, {f"rows.{form}": text[form]}) / f"rows.{form}").shown == ["[1]q|a", "q|a"]


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_a_table_of_images_is_never_held_whole(tmp_path, form):
    start = png(1)
    table = pyarrow.Table.from_pylist(asking(*(start + bytes([number]) * (1 << 20) for number in range(120))))
    save = pyarrow.parquet.write_table if form == "parquet" else pyarrow.feather.write_feather
    save(table, file := tmp_path / f"rows.{form}")
    tracemalloc.start()
    try:
        assert sum(len(parsed.images) for _, _, parsed in parsing(file).rows()) == 120
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
