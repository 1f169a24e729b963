"""What SwanLab's cloud and its dashboard hold: SwanLab itself, against a stand-in server on the loopback interface."""

import json
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.runs import run

pytestmark = pytest.mark.slow

# Each start is (the step that it resumes, its last step). A step's loss is 100 times the start's number, plus the step.
SCRIPT = """
import json, os, sys, time
from pathlib import Path

port, starts, upload_text = json.loads(sys.argv[1])

def only_the_server(event, arguments):
    if event == "socket.getaddrinfo" and arguments[:2] != ("127.0.0.1", port):
        raise OSError("no network")

sys.addaudithook(only_the_server)
from open_r1_video.runs.files import METRICS_FILE, RunFiles
from open_r1_video.runs.swanlab_log import SwanLabLog

for number, (first, last) in enumerate(starts, 1):
    files = RunFiles("run", first)
    log = SwanLabLog("run", None, {"judge_api_base": "http://me:PASSWORD@judge/v1"}, first, upload_text=upload_text)
    for step in range(first + 1, last + 1):
        metrics = {"loss": 100 * number + step}
        samples = [{"id": "PRIVATE id", "student_prompt": "PRIVATE prompt", "completion": f"reply {metrics['loss']}"}]
        files.add(METRICS_FILE, step, [metrics])
        files.add_rollouts(step, samples)
        log.log(step, metrics, samples)
        print("Skipped a PRIVATE row", flush=True)
    log.finish(ValueError("a PRIVATE row is broken"))
    time.sleep(1 - time.time() % 1)  # SwanLab names a folder by the second

import swanlab

if os.environ["SWANLAB_MODE"] == "local":
    from swanboard.controller import experiment, project

    def shown(response):
        return json.loads(response.body)["data"]

    page = {}
    for each in shown(project.get_project_info())["experiments"]:
        page[each["name"]] = {
            tag: [point["data"] for point in shown(experiment.get_tag_data(each["id"], tag))["list"]]
            for tag in ("loss", "rollouts")
        }
    Path("dashboard.json").write_text(json.dumps(page))
if os.environ["SWANLAB_MODE"] != "online":
    for folder in sorted(Path("run/swanlog").glob("run-*")):
        swanlab.sync(folder)
"""


class Cloud(BaseHTTPRequestHandler):
    """It keeps each experiment's losses, and tells a resumed one how far it has got."""

    def answer(self):
        server, raw = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        server.received += raw
        status, path = 201, self.path.partition("?")[0]
        reply = {"sid": "session", "expiredAt": "2099-01-01T00:00:00.000Z", "name": "trial", "path": "/me/trial"}
        reply |= {"userInfo": {"username": "me", "name": "me"}, "group": {"username": "me"}, "cuid": "project"}
        reply |= {"_count": {"experiments": 0}, "createdAt": "2025-01-01T00:00:00.000Z"}
        if path.endswith("/experiment"):
            body = json.loads(raw)
            status, reply["cuid"] = 200 if body["cuid"] in server.names else 201, body["cuid"]
            server.names.setdefault(body["cuid"], body["name"])
        elif "/summaries/" in path:
            points = server.losses[path.rpartition("/")[2]]
            reply = {"scalar": [{"key": "loss", "step": max(points)[0]}] if points else []}
        elif path.endswith("/house/metrics") and (body := json.loads(raw))["type"] == "scalar":
            points = [(each["index"], each["data"]) for each in body["metrics"] if each["key"] == "loss"]
            server.losses[body["experimentId"]] += points
        elif path.endswith("/presigned/put"):
            reply = {"urls": [f"http://127.0.0.1:{server.server_port}/file" for _ in json.loads(raw)["paths"]]}
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *arguments):
        pass


def log_and_sync(folder, mode, starts, upload_text=False):
    """Each experiment's losses in the cloud, and every byte that was sent there."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Cloud) as server:
        server.received, server.names, server.losses = b"", {}, defaultdict(list)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_port
        env = {"SWANLAB_MODE": mode, "SWANLAB_API_KEY": "made-up", "SWANLAB_API_HOST": f"http://127.0.0.1:{port}"}
        (folder / "train.py").write_text(SCRIPT)  # SwanLab records the command line
        try:
            command = [sys.executable, "train.py", json.dumps([port, starts, upload_text])]
            said = run(command, env | {"HOME": folder, "no_proxy": "*"}, cwd=folder, timeout=120).stderr
        finally:
            server.shutdown()
    assert "SwanLab failed" not in said
    return [(name, [loss for _, loss in server.losses[key]]) for key, name in server.names.items()], server.received


STOPPED_THEN_KILLED = [(0, 2), (2, 4), (3, 5)]  # the second start dies one step after its checkpoint
FINAL_LOSSES = [101, 102, 203, 304, 305]


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_the_cloud_shows_the_steps_that_count_and_no_text_of_a_row(mode, tmp_path):
    experiments, received = log_and_sync(tmp_path, mode, STOPPED_THEN_KILLED)
    first_start = [("run", [101, 102])] if mode == "offline" else []  # `swanlab sync` uploads each start by itself
    assert experiments == [*first_start, ("run", [101, 102, 203, 204]), ("run-from-3", FINAL_LOSSES)]
    assert b"http://judge/v1" in received and b"ValueError" in received
    assert b"PRIVATE" not in received and b"PASSWORD" not in received
    assert not [file for file in (tmp_path / "run/swanlog").rglob("*.*") if b"PRIVATE" in file.read_bytes()]


def test_the_cloud_gets_samples_and_the_terminal_on_request(tmp_path):
    received = log_and_sync(tmp_path, "online", [(0, 1)], upload_text=True)[1]
    assert all(text in received for text in (b"PRIVATE prompt", b"Skipped a PRIVATE row", b"PRIVATE row is broken"))


def test_the_dashboard_has_one_experiment_with_its_samples_and_syncing_it_leaves_them_behind(tmp_path):
    experiments, received = log_and_sync(tmp_path, "local", STOPPED_THEN_KILLED)
    [(name, shown)] = json.loads((tmp_path / "dashboard.json").read_text()).items()
    assert (name, shown["loss"]) == ("run", FINAL_LOSSES)
    replies = [text.rpartition("\n")[2] for [text] in shown["rollouts"]]
    assert replies == [f"reply {loss}" for loss in FINAL_LOSSES]
    assert experiments[-1][1] == FINAL_LOSSES and b"PRIVATE" not in received


SWEEP = """
import json, sys
from pathlib import Path

looked_up = []

def no_network(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        looked_up.append(arguments)
        raise OSError("no network")

sys.addaudithook(no_network)
from open_r1_video import report

for step in (1, 2):  # the second report brings the first one's dashboard up to date
    for name, loss in (("a", 10), ("b", 20)):
        Path("sweep", name).mkdir(parents=True, exist_ok=True)
        with open(f"sweep/{name}/metrics.jsonl", "a") as file:
            print(json.dumps({"step": step, "loss": loss + step}), file=file)
    report.main(["sweep", "--swanlab", "true"])
assert not looked_up

from swanboard.controller import experiment, project

def shown(response):
    return json.loads(response.body)["data"]

print(json.dumps({
    each["name"]: [point["data"] for point in shown(experiment.get_tag_data(each["id"], "loss"))["list"]]
    for each in shown(project.get_project_info())["experiments"]
}))
"""


def test_a_sweep_gets_one_local_dashboard_whatever_swanlabs_mode(tmp_path):
    env = {"HOME": tmp_path, "SWANLAB_MODE": "online", "SWANLAB_PROJECT": "mine"}
    said = run([sys.executable, "-c", SWEEP], env, cwd=tmp_path, timeout=120).stdout
    assert "swanlab watch sweep/report.swanlog" in said
    assert json.loads(said.splitlines()[-1]) == {"a": [11, 12], "b": [21, 22]}
