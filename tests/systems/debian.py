"""A cache, outside the checkout, of things unpacked from Debian's archive without installing them."""

import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("CKPT_TEST_CACHE", "/var/cache/ckpt-systems"))
NATIVE = platform.machine()
DEBIAN_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def is_cached(name):
    return (CACHE / name / ".recipe").exists()


def cached(name, build, *recipe):
    """Return the cache's directory `name`, first calling build(directory, *recipe) if it is missing or stale."""
    directory = CACHE / name
    stamp = directory / ".recipe"
    if not stamp.exists() or stamp.read_text() != repr(recipe):
        print(f"preparing {directory}", flush=True)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        build(directory, *recipe)
        stamp.write_text(repr(recipe))
    return directory


def mirror():
    """The Debian mirror that this machine's apt uses."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.check_output(query, text=True).split()
    if not mirrors:
        raise SystemExit("apt knows no Debian mirror: this needs a Debian machine, after `apt-get update`")
    return mirrors[0]


def unpack(root, suite, arch, packages):
    """Unpack the packages and all that they depend on into root, running none of their scripts."""
    with tempfile.TemporaryDirectory() as scratch:
        state = Path(scratch)
        for directory in "lists/partial", "archives/partial":
            (state / directory).mkdir(parents=True)
        (state / "status").touch()
        (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror()} {suite} main\n")
        settings = {
            "APT::Architecture": DEBIAN_NAMES[arch],
            "APT::Architectures": DEBIAN_NAMES[arch],
            "APT::Sandbox::User": "root",
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
            "Debug::NoLocking": 1,
            "Dir::Cache": state,
            "Dir::Etc::SourceList": state / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State": state,
            "Dir::State::status": state / "status",
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
        for archive in sorted(state.glob("archives/*.deb")):
            subprocess.run(["dpkg", "-x", archive, root], check=True)


def unpack_newer(root, package, programs):
    """Unpack a package of Debian 13, and point the programs that match the globs at the libraries beside them."""
    unpack(root, "trixie", NATIVE, [package])
    libraries = root / f"usr/lib/{NATIVE}-linux-gnu"
    loader = next(libraries.glob("ld-linux-*"))
    search = f"{libraries}:{root}/usr/lib:{root}/usr/lib/{package}"
    for program in {path for pattern in programs for path in root.glob(pattern) if not path.is_symlink()}:
        if subprocess.run(["patchelf", "--print-interpreter", program], capture_output=True).returncode == 0:
            patch = ["patchelf", "--set-interpreter", loader, "--force-rpath", "--set-rpath", search, program]
            subprocess.run(patch, check=True)
