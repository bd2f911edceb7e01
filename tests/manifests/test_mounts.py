import os

import pytest

from outlast.core.errors import OutlastError
from outlast.manifests import File, Local, Mount
from outlast.manifests.resolve import Resolved, StoredMount, bucket_mounts
from outlast.storage.stores.keys import task_prefix
from tests.manifests.conftest import Bench, write_tree

MOUNTABLE = ["s3://data/open", Mount("s3://data/out/", read_only=False)]


def mounting(url, path="data", **options):
    return Resolved(mounts=(StoredMount(path=path, url=url, **options),))


def test_a_mount_is_stored_without_keys_and_gets_them_on_the_worker(s3_bench, minio, monkeypatch):
    url = f"s3://{minio.new_bucket()}/set"
    with pytest.raises(OutlastError, match="nothing at"):
        s3_bench.resolve({"data": Mount(url)})
    resolved = s3_bench.resolve({"data": Mount(url, read_only=False)})
    assert minio.SECRET_KEY not in resolved.model_dump_json()
    assert s3_bench.is_untouched()

    monkeypatch.setenv("AWS_SESSION_TOKEN", "session")
    (mount,) = bucket_mounts(resolved.mounts)
    assert (mount.path, mount.prefix, mount.read_only, mount.endpoint) == (
        "data",
        "set/",
        False,
        minio.endpoint,
    )
    assert mount.credentials == {
        "AWS_ACCESS_KEY_ID": minio.ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": minio.SECRET_KEY,
        "AWS_SESSION_TOKEN": "session",
    }

    monkeypatch.setenv("KEY", "other")
    own = mounting(url, access_key_env="KEY", secret_key_env="KEY")
    (mount,) = bucket_mounts(own.mounts)
    assert mount.credentials == {"AWS_ACCESS_KEY_ID": "other", "AWS_SECRET_ACCESS_KEY": "other"}


def test_mounted_attachments_are_plain_objects_that_only_their_task_may_mount(s3_bench, minio, tmp_path):
    files = {f"part {number % 3}/é\u202f{number}.txt": str(number) for number in range(30)}
    write_tree(tmp_path, files | {"large": "x" * 9 * 2**20})
    (tmp_path / "empty").mkdir()
    seen = []
    resolved = s3_bench.resolve(
        {"in": Local(tmp_path, mount=True)}, progress=lambda *report: seen.append(report)
    )

    assert resolved.snapshot.files == 0
    assert seen[-1] == (9 * 2**20 + 50,) * 2
    (mount,) = bucket_mounts(s3_bench.combine(Resolved(), resolved).mounts)
    assert mount.read_only
    assert mount.prefix.startswith(f"store/{task_prefix('task')}")
    client = minio.client()
    keys = {
        each["Key"].removeprefix(mount.prefix)
        for each in client.list_objects_v2(Bucket=mount.bucket)["Contents"]
    }
    assert keys == {*files, "large", "empty/"}
    assert (
        client.get_object(Bucket=mount.bucket, Key=mount.prefix + "part 1/é\u202f7.txt")["Body"].read()
        == b"7"
    )

    again = s3_bench.resolve({"in": Local(tmp_path / "empty", mount=True)})
    assert again.mounts[0].url != resolved.mounts[0].url
    others = s3_bench.resolve({"in": Local(tmp_path / "empty", mount=True)}, task="other")
    for refused in (others, mounting(resolved.mounts[0].url, read_only=False)):
        with pytest.raises(OutlastError, match="cannot be mounted"):
            s3_bench.combine(Resolved(), refused)


def test_what_a_mount_cannot_hold_is_refused_before_any_upload(s3_bench, tmp_path):
    write_tree(tmp_path, {"links/a": "a", os.fsdecode(b"names/\xff"): ""})
    (tmp_path / "links/b").symlink_to("a")
    for name, cause in {
        "links": "is a symlink",
        "names": "has a name",
        "links/a": "is not a directory",
    }.items():
        with pytest.raises(OutlastError, match=cause):
            s3_bench.resolve({"a": File("a"), "in": Local(tmp_path / name, mount=True)})
    assert s3_bench.is_untouched()


@pytest.mark.parametrize(
    "tasks",
    [mounting("s3://data/open"), mounting("s3://data/open/a/"), mounting("s3://data/out/a", read_only=False)],
)
def test_a_task_may_mount_what_the_agent_lists(bench, tasks):
    assert bench.combine(Resolved(), tasks, MOUNTABLE) == tasks


@pytest.mark.parametrize(
    "tasks",
    [
        mounting("s3://data"),
        mounting("s3://data/open-not"),
        mounting("s3://data2/open"),
        mounting("s3://data/open", read_only=False),
        mounting("s3://data/open", endpoint="https://example.com"),
        mounting("s3://data/open", region="elsewhere"),
        mounting("s3://data/open", access_key_env="OPENAI_API_KEY", secret_key_env="OPENAI_API_KEY"),
    ],
)
def test_a_task_may_mount_nothing_else(bench, tasks):
    with pytest.raises(OutlastError) as caught:
        bench.combine(Resolved(), tasks, MOUNTABLE)
    assert caught.value.kind == "mount_refused"
    assert bench.combine(tasks, Resolved()) == tasks


@pytest.mark.parametrize(
    "fields",
    [{"path": "../up"}, {"path": "/etc"}, {"path": ""}, {"url": "s3://data/open/../x"}, {"url": "/etc"}],
)
def test_a_stored_mount_is_checked_before_it_is_used(bench, fields):
    stored = Resolved.model_validate({"mounts": [{"path": "data", "url": "s3://data/open", **fields}]})
    with pytest.raises(OutlastError) as caught:
        bench.combine(Resolved(), stored, MOUNTABLE)
    assert caught.value.kind == "bad_manifest"


def test_nobody_mounts_the_store(s3_url):
    bucket = s3_url.removesuffix("/store")
    for store, overlaps in {
        s3_url: ["", "/store", "/store/tasks/a"],
        bucket: ["", "/tasks", "/content"],
    }.items():
        bench = Bench(store)
        for suffix in overlaps:
            with pytest.raises(OutlastError, match="overlaps the store"):
                bench.combine(Resolved(), mounting(bucket + suffix), [bucket])
            with pytest.raises(OutlastError, match="overlaps the store"):
                bench.resolve({"data": Mount(bucket + suffix)})
        assert bench.combine(Resolved(), mounting(f"{bucket}/store-data"), [bucket]).mounts


def test_nothing_lies_at_below_or_across_a_mount(bench):
    mounted = mounting("s3://data/open", "a/b")
    clashing = [bench.resolve({path: File("")}) for path in ("a", "a/b", "a/b/c")]
    clashing += [mounting("s3://data/open/x", path) for path in ("a", "a/b", "a/b/c")]
    for other in clashing:
        for agents, tasks in ((mounted, other), (other, mounted)):
            with pytest.raises(OutlastError) as caught:
                bench.combine(agents, tasks, MOUNTABLE)
            assert caught.value.kind == "manifest_clash"
    assert bench.combine(bench.resolve({"a/b2": File("")}), mounted, MOUNTABLE).mounts == mounted.mounts
    assert bench.combine(mounted, mounted, MOUNTABLE) == mounted
