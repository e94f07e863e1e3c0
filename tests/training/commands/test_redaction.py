import pytest

from picket.training.commands.redaction import is_hashed_name, make_name_hasher, redact_names

hash_name = make_name_hasher(b"a" * 32)


def test_hash_depends_on_key_and_is_idempotent():
    assert is_hashed_name(hash_name("ls"))
    assert hash_name(hash_name("ls")) == hash_name("ls") != make_name_hasher(b"b" * 32)("ls")


@pytest.mark.parametrize(
    "name",
    ["PASSWORD123", "summer-2026", "letmein", "Tr0ub", "dor33", "sudo letmein", "ls --letmein"],
)
def test_unknown_names_from_user_input_are_hashed_at_any_frequency(name):
    redacted = redact_names([name] * 50, hash_name, is_user_input=True)
    assert redacted == [hash_name(name)] * 50
    assert redact_names(redacted, hash_name, is_user_input=True) == redacted


@pytest.mark.parametrize("name", ["nmap", "python3.12", "cd", "=", "?", "sudo", "sudo ls -a -l"])
def test_allowlisted_programs_and_placeholders_are_not_hashed(name):
    assert redact_names([name], hash_name, is_user_input=True) == [name]


def test_executed_programs_are_hashed_only_with_long_flags():
    redacted = redact_names(["deploy", "deploy -f", "deploy --odd"], hash_name, is_user_input=False)
    assert redacted == ["deploy", "deploy -f", hash_name("deploy --odd")]


def test_user_input_in_executed_names_is_not_hashed():
    redacted = redact_names(
        ["deploy", "letmein"], hash_name, is_user_input=True, executed_names={"deploy"}
    )
    assert redacted == ["deploy", hash_name("letmein")]
