"""The SSRF guard's rules, tested on values only. No test here opens a connection or uses DNS."""

import pytest

from jobs.model.errors import ConfigurationError, Refusal
from jobs.webhooks.guard import AddressGuard

PUBLIC = "93.184.216.34"


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1"),
        *("169.254.1.1", "100.64.0.1", "192.0.0.192", "224.0.0.1", "255.255.255.255"),
        *("::1", "::", "fe80::1", "fe80::1%eth0", "fd00::1", "fec0::1", "ff0e::1"),
        *("::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::", "2001::1"),
    ],
)
def test_a_non_public_address_is_refused(address):
    assert not AddressGuard().permits(address)


@pytest.mark.parametrize(
    "address", [PUBLIC, "2606:2800::1", f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}"]
)
def test_a_public_address_is_permitted(address):
    assert AddressGuard().permits(address)


def test_an_allowed_range_opens_that_range_alone():
    guard = AddressGuard(["10.1.0.0/16,::1"])
    addresses = ("10.1.2.3", "::ffff:10.1.2.3", "::1", "10.2.0.1", "127.0.0.1")
    assert list(map(guard.permits, addresses)) == [True, True, True, False, False]
    with pytest.raises(ConfigurationError, match="--webhook-allow"):
        AddressGuard(["localhost"])


@pytest.mark.parametrize(
    "host",
    ["localhost", "a.LOCALHOST.", "127.1", "2130706433", "0x7f.1", "[::1]", "a.example@10.0.0.1"],
)
def test_each_spelling_of_a_private_address_is_refused_at_once(host):
    with pytest.raises(Refusal, match="--webhook-allow"):
        AddressGuard().check_url(f"https://{host}/hook", "url")


@pytest.mark.parametrize(
    "url",
    [
        "",
        "a.example",
        "file:///a",
        "http://",
        "http://[",
        "http://xn--/",
        "http://a.example/\n",
        "http://a.example:99999/",
        "http://a.example/\0",
        "http://a.example/" + "a" * 3000,
    ],
    ids=range(10),
)
def test_an_invalid_url_is_refused(url):
    with pytest.raises(Refusal, match="http or https URL"):
        AddressGuard().check_url(url, "url")


def test_a_host_name_is_resolved_and_checked_each_time():
    answers = iter([[PUBLIC], ["10.0.0.1", PUBLIC], ["10.0.0.1"]])
    guard = AddressGuard(resolver=lambda _: next(answers))
    guard.check_url("https://a.example/", "url")
    assert guard.addresses_for("a.example") == guard.addresses_for("a.example") == [PUBLIC]
    with pytest.raises(Refusal, match="--webhook-allow"):
        guard.addresses_for("a.example")
