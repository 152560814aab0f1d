"""Ways to reach a daemon's HTTP port."""

import http.client
import json
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

SERVER = {"http": "127.0.0.1:0", "token": "sesame"}


def url(daemon):
    return next(line for line in daemon.banner if line.startswith("dashboard:")).split()[1]


def fetch(daemon, path, method="GET", **headers):
    """The response, with its body as `text`."""
    connection = http.client.HTTPConnection(urlsplit(url(daemon)).netloc, timeout=20)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        response.text = response.read().decode()
        return response


def overview(daemon, **headers):
    return json.loads(fetch(daemon, "/overview", **headers).text)


def samples(daemon):
    families = text_string_to_metric_families(fetch(daemon, "/metrics").text)
    return [sample for family in families for sample in family.samples]


def metric(daemon, name, **labels):
    (value,) = (sample.value for sample in samples(daemon) if (sample.name, sample.labels) == (name, labels))
    return value
