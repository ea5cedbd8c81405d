"""Streaming over real HTTP, from moto's S3 server on loopback."""

import multiprocessing
import os
import signal
import threading
import uuid
from collections import Counter
from types import SimpleNamespace

import boto3
import pytest
import torch
from moto.server import create_backend_app
from werkzeug.serving import make_server

from hive_mega.errors import UserError
from tests.data.examples import answer, flip_bit, llava, open_corpus, write_lines
from tests.support.tokenizers import TEMPLATES, save_tokenizer

FORK = multiprocessing.get_context("fork")
FIRST_SHARD = "shard.00000.mds"


class Store:
    """The server, counting the shards that it sends."""

    def __init__(self):
        self.downloads, self.on_download, self.port = Counter(), None, 0
        self._s3 = create_backend_app("s3")

    def __call__(self, request, respond):
        if request["REQUEST_METHOD"] == "GET" and request["PATH_INFO"].endswith(".mds"):
            self.downloads[request["PATH_INFO"].rpartition("/")[2]] += 1
            if self.on_download:
                self.on_download()
        return self._s3(request, respond)

    def start(self):
        self._server = make_server("127.0.0.1", self.port, self)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


@pytest.fixture
def store(monkeypatch):
    store = Store()
    store.start()
    environment = {
        "S3_ENDPOINT_URL": f"http://127.0.0.1:{store.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    yield store
    store.stop()


@pytest.fixture
def remote(store, scene_data, tmp_path):
    client, bucket = boto3.client("s3", endpoint_url=os.environ["S3_ENDPOINT_URL"]), uuid.uuid4().hex
    client.create_bucket(Bucket=bucket)

    def put(name, content):
        client.put_object(Bucket=bucket, Key=f"data/{name}", Body=content)

    def open_remote(name="data", **settings):
        return open_corpus(f"s3://{bucket}/{name}", cache_dir=str(tmp_path / "cache"), **settings)

    for path in scene_data.iterdir():
        put(path.name, path.read_bytes())
    return SimpleNamespace(put=put, open=open_remote, cache=tmp_path / "cache", local=open_corpus(scene_data))


def test_ranks_share_a_small_cache_and_download_each_shard_about_once(store, remote, scene_data):
    sizes = {path.name: path.stat().st_size for path in scene_data.glob("*.mds")}
    limit, ranks, batch = sum(sizes.values()) // 3, 3, 12
    remote.cache.mkdir()
    (remote.cache / "mine.mds").write_bytes(b"not the cache's")
    step_end = FORK.Barrier(ranks)

    def read_an_epoch(rank):
        torch.set_num_threads(1)  # OpenMP threads do not survive a fork.
        corpus = remote.open(cache_gib=limit / 2**30, shuffle_window=60)
        for ids in corpus.order(0).ids(0, len(corpus)).reshape(-1, batch):
            for index in ids[rank::ranks]:
                assert answer(corpus, index) == answer(remote.local, index)
            step_end.wait(60)

    processes = [FORK.Process(target=read_an_epoch, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * ranks
    assert store.downloads.keys() == sizes.keys()
    assert sum(sizes[name] for name in store.downloads.elements()) <= 1.1 * sum(sizes.values())
    assert sum(path.stat().st_size for path in remote.cache.glob("*.cached")) <= limit
    assert (remote.cache / "mine.mds").exists()


def test_an_outage_is_waited_out_and_one_that_is_not_leaves_nothing_stuck(store, remote, caplog):
    impatient, patient = remote.open(retry_seconds=0), remote.open()
    store.stop()
    with pytest.raises(UserError, match=f"cannot download .*{FIRST_SHARD}"):
        impatient[0]
    # The store comes back once the reader has failed and says that it will try again.
    caplog.handler.addFilter(restart := lambda record: "trying again" in record.msg and not store.start())
    try:
        assert answer(patient, 0) == answer(remote.local, 0)
    finally:
        caplog.handler.removeFilter(restart)
    assert "trying again" in caplog.text


def test_a_parents_template_comes_with_its_data(remote, make_data, tmp_path):
    save_tokenizer(tmp_path, "qwen")
    data = make_data(write_lines(tmp_path / "rows.jsonl", [llava("why?", "red")]), tokenizer=tmp_path)
    for path in data.iterdir():
        remote.put(f"parent/{path.name}", path.read_bytes())
    assert remote.open("data/parent").tokenizer.style.template == TEMPLATES["qwen"]


def test_a_corrupt_remote_shard_is_named_and_never_cached(remote, scene_data):
    intact = (scene_data / FIRST_SHARD).read_bytes()
    remote.put(FIRST_SHARD, intact[:-1] + bytes([intact[-1] ^ 1]))
    corpus = remote.open()
    with pytest.raises(UserError, match=f"{FIRST_SHARD} is corrupt"):
        corpus[0]
    remote.put(FIRST_SHARD, intact)
    assert answer(corpus, 0) == answer(remote.local, 0)


def test_a_shard_damaged_in_the_cache_is_fetched_again(store, remote, scene_data):
    corpus, intact = remote.open(), (scene_data / FIRST_SHARD).read_bytes()
    corpus[0]
    (cached,) = (path for path in remote.cache.glob("*.cached") if path.read_bytes() == intact)
    flip_bit(cached, 4)
    assert answer(corpus, 0) == answer(remote.local, 0)
    assert store.downloads[FIRST_SHARD] == 2


def test_a_reader_killed_in_mid_download_blocks_nobody(store, remote):
    corpus = remote.open()
    victim = FORK.Process(target=lambda: corpus[0])
    store.on_download = victim.kill
    victim.start()
    victim.join()
    store.on_download = None
    assert victim.exitcode == -signal.SIGKILL
    assert answer(remote.open(), 0) == answer(remote.local, 0)


def test_a_wrong_url_or_too_small_a_cache_is_refused_on_opening(remote):
    with pytest.raises(UserError, match="not found"):
        remote.open("elsewhere")
    with pytest.raises(UserError, match=r"cache_gib.*too small"):
        remote.open(cache_gib=1e-4)
