"""Copies from MinIO through boto3, and from a loopback stand-in through Azure's SDK."""

import os

import pytest

from outlast.core.errors import Outage, OutlastError
from outlast.manifests import S3, AzureBlob
from outlast.storage.snapshots.changes import CHUNK_BYTES
from tests.manifests.servers import AzureAccount, serving

OBJECTS = {
    "set/a b+é%20.txt": b"a",
    "set/deep/er/large": os.urandom(CHUNK_BYTES + 5),
    "set/empty": b"",
    "set/hollow/": b"",
    "set-aside/b": b"b",
}


@pytest.fixture
def azure(monkeypatch):
    with serving(AzureAccount, blobs={}, folders=set()) as server:
        connection = f"BlobEndpoint={server.url}/account;SharedAccessSignature=sv=2024-11-04&sig="
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection + "good")
        monkeypatch.setenv("WRONG", connection + "hush")
        yield server


@pytest.fixture(params=["s3", "azure"])
def service(request):
    """A way to store an object, and a way to name one in a manifest."""
    if request.param == "azure":
        return request.getfixturevalue("azure").blobs.__setitem__, lambda key: AzureBlob("data", key)
    bucket = request.getfixturevalue("s3_url").split("/")[2]
    client = request.getfixturevalue("minio").client()
    return (
        lambda key, body: client.put_object(Bucket=bucket, Key=key, Body=body),
        lambda key: S3(f"s3://{bucket}/{key}"),
    )


def test_an_object_or_a_folder_is_copied(bench, service):
    put, entry = service
    for key, body in OBJECTS.items():
        put(key, body)
    with pytest.raises(OutlastError, match="There is nothing at"):
        bench.resolve({"in": entry("se")})
    assert bench.is_untouched()

    resolved = bench.resolve(
        {"in": entry("set"), ".": entry("set-aside/"), "x/one": entry("set/a b+é%20.txt")}
    )
    assert bench.files(resolved) == {
        "in/a b+é%20.txt": b"a",
        "in/deep/er/large": OBJECTS["set/deep/er/large"],
        "in/empty": b"",
        "b": b"b",
        "x/one": b"a",
    }
    assert bench.entries(resolved)["in/hollow"].kind == "dir"


def test_an_object_that_changes_during_the_copy_is_not_taken_for_the_listed_one(bench, service):
    put, entry = service
    put("a", b"old")
    with pytest.raises(Outage, match="changed while it was copied"):
        bench.resolve({"a": entry("a")}, progress=lambda done, total: total and put("a", b"new"))


def test_s3_takes_its_own_endpoint_and_keys(bench, minio, monkeypatch):
    bucket = minio.new_bucket()
    minio.client().put_object(Bucket=bucket, Key="a", Body=b"a")
    monkeypatch.setenv("KEY", minio.ACCESS_KEY)
    monkeypatch.setenv("SECRET", minio.SECRET_KEY)
    access = {"endpoint": minio.endpoint, "access_key_env": "KEY", "secret_key_env": "SECRET"}
    assert bench.files(bench.resolve({"in": S3(f"s3://{bucket}", **access)})) == {"in/a": b"a"}

    with pytest.raises(OutlastError, match="NoSuchBucket"):
        bench.resolve({"in": S3("s3://absent/a", **access)})
    with pytest.raises(OutlastError, match="Unable to locate credentials"):
        bench.resolve({"in": S3(f"s3://{bucket}", endpoint=minio.endpoint)})
    monkeypatch.setenv("SECRET", "wrong")
    with pytest.raises(OutlastError, match="Check the keys"):
        bench.resolve({"in": S3(f"s3://{bucket}/a", **access)})


@pytest.mark.parametrize("keys", [["set/../../up"], ["set//root"], ["set/a", "set/a/b"]])
def test_keys_that_are_no_tree_are_refused(bench, azure, keys):
    azure.blobs.update(dict.fromkeys(keys, b"x"))
    with pytest.raises(OutlastError, match=r"cannot be a path|both a file and a folder"):
        bench.resolve({"in": AzureBlob("data", "set")})
    assert bench.is_untouched()


def test_azure_directories_of_a_hierarchical_account_are_directories(bench, azure):
    azure.blobs.update({"a": b"", "a/b": b"b"})
    azure.folders.add("a")
    assert bench.files(bench.resolve({".": AzureBlob("data")})) == {"a/b": b"b"}


def test_azure_names_what_is_wrong_but_not_the_secret(bench, azure):
    with pytest.raises(OutlastError, match=r"HTTP 403\)\. Check WRONG") as caught:
        bench.resolve({"in": AzureBlob("data", connection_string_env="WRONG")})
    assert "hush" not in str(caught.value)
    with pytest.raises(OutlastError, match="container's name"):
        bench.resolve({"in": AzureBlob("absent", "a")})
    with pytest.raises(OutlastError, match="PATH does not hold"):
        bench.resolve({"in": AzureBlob("data", connection_string_env="PATH")})
