"""Generates seeded, synthetic command histories for the demo and for tests."""

from random import Random

# A task is a sequence of commands. Earlier tasks in a tuple are more frequent.
_COMMON_TASKS = (
    "cd ls",
    "ls cd ls cat",
    "pwd ls less",
    "grep less",
    "clear",
    "man",
    "mkdir cd",
    "cp mv ls rm",
    "history grep",
    "find xargs grep",
)
_TASKS_BY_USER = {
    "alice": (  # Python developer
        "vim pytest vim pytest",
        "git git git",
        "rg vim",
        "ruff mypy vim",
        "git tig git gh",
        "python vim python",
        "uv uv pytest",
        "make docker curl jq",
        "tmux",
    ),
    "bob": (  # system administrator
        "systemctl journalctl tail",
        "ssh exit ssh",
        "df du sort head",
        "ps grep kill",
        "nano nginx systemctl",
        "apt apt needrestart",
        "ss ip dig ping",
        "useradd passwd chown chmod",
        "rsync crontab",
    ),
    "carol": (  # data analyst
        "psql psql",
        "head cut sort uniq",
        "Rscript emacs Rscript",
        "wc awk column",
        "jupyter",
        "aws gunzip duckdb",
        "python head",
        "quarto scp",
        "git",
    ),
    "dave": (  # site reliability engineer
        "kubectl kubectl grep kubectl",
        "terraform vim terraform",
        "helm kubectl stern",
        "aws jq",
        "git git",
        "docker docker",
        "curl jq dig",
        "ssh htop exit",
        "ansible-playbook vault",
    ),
    "erin": (  # firmware developer
        "nvim make nvim make",
        "gdb nvim",
        "cmake ninja ctest",
        "git git",
        "openocd minicom",
        "objdump less readelf",
        "dmesg tail lsusb",
        "valgrind",
        "clang-format diff",
    ),
}
_RARE_COMMANDS = (
    "bc cal chgrp cmp date env file free gzip id ln locate lsof md5sum nc nl od openssl paste "
    "printenv realpath rmdir sed seq sleep stat tac tar tee top touch tr tree uname unzip uptime "
    "watch wget which whoami xxd zip"
)


def generate_histories(seed: int = 0, command_count: int = 5000) -> dict[str, list[str]]:
    """Return `command_count` command names for each of five users.

    For the same `seed`, a shorter history is a prefix of a longer one.
    """
    return {
        user: _generate_history(tasks, Random(f"{user} {seed}"), command_count)
        for user, tasks in _TASKS_BY_USER.items()
    }


def _generate_history(user_tasks: tuple[str, ...], rng: Random, command_count: int) -> list[str]:
    tasks = [task.split() for task in (*user_tasks, *_COMMON_TASKS)]
    weights = [2 / rank for rank in range(1, len(user_tasks) + 1)]
    weights += [rng.uniform(0.2, 1.5) / rank for rank in range(1, len(_COMMON_TASKS) + 1)]
    rare_commands = _RARE_COMMANDS.split()
    rng.shuffle(rare_commands)
    history: list[str] = []
    while len(history) < command_count:
        # Each session perturbs the weights, so that the task mix varies over time.
        session_weights = [weight * rng.gammavariate(1.5, 1) for weight in weights]
        for task in rng.choices(tasks, session_weights, k=rng.randint(10, 60)):
            history += [command for command in task if rng.random() < 0.9]
            if rng.random() < 0.06:
                history.append(rare_commands[int(rng.expovariate(0.15)) % len(rare_commands)])
    return history[:command_count]
