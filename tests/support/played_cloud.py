"""Plays the Cloud TPU, Compute Engine and Secret Manager APIs on loopback, for the real gcloud.

A machine is a folder, and its programs are local processes. States and refusals follow the API's
reference and the errors that its users report.
"""

import base64
import contextlib
import json
import os
import re
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import google_crc32c

PROJECT, ZONE = "project", "us-west4-a"
PARENT = f"projects/{PROJECT}/locations/{ZONE}"
STOCK_OUT = {"code": 8, "message": f'There is no more capacity in the zone "{ZONE}"'}
_DELETABLE = "ACCEPTED", "WAITING_FOR_RESOURCES", "SUSPENDED", "FAILED"


class Refused(Exception):
    pass


class PlayedCloud(ThreadingHTTPServer):
    """Each listing moves a queued resource on to its next state.

    Attributes:
        fates: for each pod that will be asked for, its states in turn, or an error.
        created: every request to create something.
    """

    def __init__(self, machines):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.machines, self.turn = machines, threading.RLock()
        self.fates, self.created, self.secrets, self.refusals = [], [], {}, []
        self.requests, self.nodes, self.vms, self._ahead = {}, {}, {}, []
        self.url, self.vm_env = f"http://127.0.0.1:{self.server_port}", {}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def settings(self):
        apis = {"TPU": "", "COMPUTE": "compute/v1/", "SECRETMANAGER": ""}
        return {
            **{f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{k}": f"{self.url}/{v}" for k, v in apis.items()},
            "CLOUDSDK_CORE_PROJECT": PROJECT,
            "CLOUDSDK_AUTH_DISABLE_CREDENTIALS": "true",
            "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
            "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
            "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
            "CLOUDSDK_STORAGE_PROCESS_COUNT": "1",
        }

    def close(self):
        for name in list(self.vms):
            self._delete_vm(name)
        self._drop_nodes()
        self.shutdown()
        self.server_close()

    def preempt(self):
        """Runs the shutdown script on each host, and then takes the pod away."""
        scripts = []
        for node in self.nodes.values():
            for home in self._homes(node):
                script = node["metadata"]["shutdown-script"].replace("~crisp", str(home))
                scripts.append(subprocess.Popen(["bash", "-c", script], env=self.vm_env))
        with self.turn:
            for node in self.nodes.values():
                node["state"] = "PREEMPTED"
            self._ahead = ["ACTIVE", "SUSPENDING", "SUSPENDED"]
        assert [script.wait(30) for script in scripts] == [0] * len(scripts)

    def answer(self, method, path, query, body):
        if found := re.fullmatch(rf"/v2(?:alpha1)?/{PARENT}/(\w+)(?:/([\w-]+))?(:\w+)?", path):
            return self._tpu(method, *found.groups(), query, body)
        if found := re.search(r"/secrets/(.+)/versions/latest:access", path):
            if found[1] not in self.secrets:
                raise Refused(404, "NOT_FOUND", "Secret not found or has no versions.")
            data = self.secrets[found[1]].encode()
            payload = {"data": base64.b64encode(data).decode()}
            return {"payload": payload | {"dataCrc32c": str(google_crc32c.value(data))}}
        return self._compute(method, path.partition("/compute/v1/projects/")[2].split("/"), body)

    def _tpu(self, method, kind, name, verb, query, body):
        done = {"name": f"{PARENT}/operations/done", "done": True}
        match method, kind:
            case "GET", "operations":
                return done | ({"error": STOCK_OUT} if name == "refused" else self._response)
            case "GET", "queuedResources" if name:
                return self.requests[name]
            case "GET", "queuedResources":
                self._advance()
                return {kind: list(self.requests.values())}
            case "GET", "nodes":
                return self.nodes[name] if name else {kind: list(self.nodes.values())}
            case "POST", "nodes" if verb == ":getGuestAttributes":
                host = {"namespace": "deviceInfo", "key": "hostname", "value": name}
                key = {"namespace": "hostkeys", "key": "ssh-rsa", "value": "AAAA"}
                each = {"queryValue": {"items": [host, key]}}
                return {"guestAttributes": [each] * len(self.nodes[name]["networkEndpoints"])}
            case "PATCH", "nodes":
                self.nodes[name]["metadata"] = body["metadata"]
            case "POST", "nodes":
                self.created.append(body)
                if self.fates.pop(0) == STOCK_OUT:
                    return {"name": f"{PARENT}/operations/refused"}
                self._add_node(query["nodeId"], body)
            case "POST", "queuedResources":
                self.created.append(body)
                name, self._ahead = query["queuedResourceId"], list(self.fates.pop(0))
                state = {"state": "ACCEPTED"}
                self.requests[name] = body | {"name": f"{PARENT}/{kind}/{name}", "state": state}
                self._response = {"response": {"name": self.requests[name]["name"]}}
            case "DELETE", "queuedResources":
                state = self.requests[name]["state"]["state"]
                if state not in _DELETABLE and not (state == "ACTIVE" and query.get("force")):
                    self.refusals.append(state)
                    why = f"DeleteQueuedResource is not supported when state is {state}"
                    raise Refused(400, "FAILED_PRECONDITION", why)
                del self.requests[name]
                self._drop_nodes()
            case "DELETE", "nodes":
                self._drop_nodes()
        return done | self._response

    _response = {"response": {}}

    def _advance(self):
        for name, request in self.requests.items() if self._ahead else ():
            state = self._ahead.pop(0)
            failed = {"state": "FAILED", "failedData": {"error": state}}
            request["state"] = {"state": state} if isinstance(state, str) else failed
            (spec,) = request["tpu"]["nodeSpec"]
            several = spec.get("multisliceParams") or spec.get("multiNodeParams") or {}
            numbered = [
                f"{several['nodeIdPrefix']}-{i}" for i in range(several.get("nodeCount", 0))
            ]
            if state == "SUSPENDED":
                self._drop_nodes()
            elif state == "ACTIVE" and not self.nodes:
                for own in numbered or [spec["nodeId"]]:
                    self._add_node(own, spec["node"] | {"queuedResource": f"{PARENT}/x/{name}"})

    def _add_node(self, name, asked):
        hosts = 2 if asked["acceleratorType"].endswith("-16") else 1
        ends = [{"ipAddress": f"{name}-w{host}"} for host in range(hosts)]
        facts = {"name": f"{PARENT}/nodes/{name}", "id": "1", "state": "READY", "apiVersion": "V2"}
        self.nodes[name] = asked | facts | {"networkEndpoints": ends}
        for home in self._homes(self.nodes[name]):
            home.mkdir(parents=True)

    def _homes(self, node):
        return [self.machines / end["ipAddress"] for end in node["networkEndpoints"]]

    def _drop_nodes(self):
        for home in (home for node in self.nodes.values() for home in self._homes(node)):
            for pid in home.glob("crisp/*/pid"):
                if not pid.with_name("exit").exists():
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(os.getpgid(int(pid.read_text())), signal.SIGKILL)
            home.rename(home.with_name(f"{home.name}.gone-{len(self.created)}"))
        self.nodes = {}

    def _compute(self, method, path, body):
        zone = f"{self.url}/compute/v1/projects/{PROJECT}/zones/{ZONE}"
        match method, path[1:]:
            case "GET", ["zones", _, "instances"]:
                return {"items": [{"name": name, "zone": zone} for name in self.vms]}
            case "POST", ["zones", _, "instances"]:
                self.created.append(body)
                self._start_vm(name := body["name"], body["metadata"]["items"][0]["value"])
            case "DELETE", ["zones", _, "instances", name]:
                self._delete_vm(name)
            case _, ["zones", _, "operations", name, *_]:
                pass
            case _:  # A project, zone, image, machine type or VM.
                link = f"{self.url}/compute/v1/projects/{'/'.join(path)}"
                return {"name": path[-1], "selfLink": link}
        links = {"selfLink": f"{zone}/operations/{name}", "targetLink": f"{zone}/instances/{name}"}
        return {"name": name, "zone": zone, "status": "DONE", "operationType": "insert", **links}

    def _start_vm(self, name, script):
        (home := self.machines / name).mkdir(parents=True)
        with open(home / "console", "w") as console:
            self.vms[name] = subprocess.Popen(
                ["bash", "-c", script],
                env=self.vm_env | {"HOME": str(home)},
                stdout=console,
                stderr=console,
                start_new_session=True,
            )

    def _delete_vm(self, name):
        os.killpg(self.vms[name].pid, signal.SIGKILL)
        self.vms.pop(name).wait()


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        request = self.command, url.path, dict(parse_qsl(url.query)), json.loads(body or "{}")
        try:
            with self.server.turn:
                code, reply = 200, self.server.answer(*request)
        except (Refused, KeyError) as error:
            code, status, message = error.args if len(error.args) > 1 else (404, "NOT_FOUND", "")
            reply = {"error": {"code": code, "status": status, "message": message}}
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = do_PATCH = do_DELETE = serve

    def log_message(self, *_):
        pass
