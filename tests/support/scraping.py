"""Reads the Prometheus metrics from /metrics."""

from prometheus_client.parser import text_string_to_metric_families


def scrape(client):
    """Fetch /metrics, and return a function that sums the samples with a given name and labels."""
    text = client.get("/metrics").raise_for_status().text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def total(name, **labels):
        found = [
            s
            for s in samples
            if s.name == f"headrace_{name}" and labels.items() <= s.labels.items()
        ]
        assert found, (name, labels)
        return sum(sample.value for sample in found)

    return total
