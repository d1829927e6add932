"""Onboarding: `init`, the JSON Schema, help output, the tutorial and the installation methods."""

import json
import os
import re
import subprocess
import tarfile

import jsonschema
import pytest
import yaml
from devkit import build
from devkit.build import BINARY
from devkit.oracle import find_document_differences
from devkit.tools import ROOT
from harness import load_outlets, select_rows

LIBRARY_TABLES = """
    CREATE TABLE author (id INT PRIMARY KEY, name TEXT, deleted_at DATETIME);
    CREATE TABLE book (id INT PRIMARY KEY, author_id INT, `on: #sale` INT, is_deleted BIT NOT NULL DEFAULT 0, FOREIGN KEY (author_id) REFERENCES author (id));
    CREATE TABLE `_odd ${name}` (`null` INT PRIMARY KEY); CREATE TABLE visit (at DATETIME);
    INSERT INTO author VALUES (1, 'a', NULL), (2, 'gone', NOW()); INSERT INTO book VALUES (1, 1, 0, 0), (2, 1, 0, 1), (3, 2, 0, 0);
    INSERT INTO `_odd ${name}` VALUES (1)"""


def run_rowmill(*arguments, binary=BINARY, **options):
    return subprocess.run([binary, *arguments], capture_output=True, text=True, timeout=120, **options)


def parse_yaml(text):
    """Parses the key `on` as a string, as YAML 1.2 does. PyYAML would parse it as a boolean."""
    return yaml.safe_load(re.sub(r"(?<=[ {])on:", '"on":', text))


@pytest.mark.smoke
def test_init_generates_runnable_config_with_valid_joins(source_database, target_database, unique_name, pipeline):
    source_database(LIBRARY_TABLES)
    source_database(f"CREATE USER {unique_name} IDENTIFIED BY 'se#cret'; GRANT ALL ON *.* TO {unique_name}")
    source_url = source_database.url.replace("root@", f"{unique_name}:se#cret@")
    result = run_rowmill("init", pipeline.config_path, "--source", source_url, "--copy", target_database.url, env={})
    assert result.returncode == 0
    text = pipeline.config_path.read_text()
    assert "cret" not in text and (pipeline.directory / "pipeline.source.password").stat().st_mode & 0o077 == 0
    pipeline.run_once()
    tables = ("author", "book", "`_odd ${name}`", "visit")
    assert [select_rows(target_database, table, "1") for table in tables] == [[(1,)], [(1,), (1,)], [(1,)], None]

    pipeline.config_path.write_text(text.replace("# - join", "- join"))
    pipeline.run_once()
    assert [book["id"] for book in json.loads(target_database.select_value("SELECT book FROM author"))] == [1]
    books = select_rows(target_database, "book", "id, author")
    assert [(key, author and json.loads(author)["name"]) for key, author in books] == [(1, "a"), (3, None)]
    assert "already exists" in run_rowmill("init", pipeline.config_path, "--source", source_database.url).stderr


def test_init_suggests_joins_for_self_references_and_junction_tables(source_database, target_database, pipeline):
    source_database("""CREATE TABLE ward (id INT PRIMARY KEY, within INT, FOREIGN KEY (within) REFERENCES ward (id));
          CREATE TABLE nurse (id INT PRIMARY KEY);
          CREATE TABLE duty (wardID INT, nurseID INT, PRIMARY KEY (wardID, nurseID),
                             FOREIGN KEY (wardID) REFERENCES ward (id), FOREIGN KEY (nurseID) REFERENCES nurse (id));
          INSERT INTO ward VALUES (1, NULL), (2, 1), (3, 2); INSERT INTO nurse VALUES (7); INSERT INTO duty VALUES (3, 7)""")
    result = run_rowmill(
        "init", pipeline.config_path, "ward", "--source", source_database.url, "--copy", target_database.url, env={}
    )
    assert result.returncode == 0
    pipeline.config_path.write_text(pipeline.config_path.read_text().replace("# - join", "- join"))
    pipeline.run_once()
    [fields] = target_database("SELECT ancestors, within_ward, children, duty FROM ward WHERE id = 3")
    root_ward = {"id": 1, "within": None}
    parent_ward = {"id": 2, "within": 1}
    assert [json.loads(field) for field in fields] == [
        [root_ward, parent_ward],
        parent_ward,
        [],
        [{"wardID": 3, "nurseID": 7, "nurse": {"id": 7}}],
    ]


def test_json_schema_validates_examples_and_lists_all_settings(pipeline):
    schema = json.loads(run_rowmill("schema").stdout)
    validator = jsonschema.Draft7Validator(schema)
    validator.check_schema(schema)
    for example in ROOT.glob("examples/*/pipeline.yaml"):
        validator.validate(parse_yaml(example.read_text()))
    assert not validator.is_valid(
        parse_yaml((ROOT / "examples/hello/pipeline.yaml").read_text().replace("path:", "paht:"))
    )

    def get_accepted_keys(config_template):
        """Replaces PLACEHOLDER with an unknown key, and returns the valid keys that the resulting error lists."""
        pipeline.config_path.write_text(config_template.replace("PLACEHOLDER", "unknown_key: 1"))
        error = pipeline.run_command("check").stderr.strip()
        return set(error.split("valid names: ")[1].split(", "))

    def get_variant_keys(subschema):
        return {name for variant in subschema["allOf"] for name in variant["then"]["properties"]}

    root_properties = schema["properties"]
    assert get_accepted_keys("PLACEHOLDER") == root_properties.keys()
    assert get_accepted_keys("source: { PLACEHOLDER }") == get_variant_keys(root_properties["source"])
    assert get_accepted_keys("sinks: { out: { PLACEHOLDER } }") == get_variant_keys(
        root_properties["sinks"]["additionalProperties"]
    )
    assert get_accepted_keys("state: { PLACEHOLDER }") == get_variant_keys(root_properties["state"])
    assert get_accepted_keys("limits: { PLACEHOLDER }") == root_properties["limits"]["properties"].keys()
    assert get_accepted_keys("routes: [{ PLACEHOLDER }]") == root_properties["routes"]["items"]["properties"].keys()
    plugins = {
        **root_properties["routes"]["items"]["properties"]["transforms"]["items"]["anyOf"][1]["properties"],
        "join": schema["definitions"]["join"],
    }
    assert plugins.keys() == {path.stem for path in build.EMBEDDED_PLUGIN_DIRECTORY.iterdir()}
    for plugin, settings in plugins.items():
        settings_line = run_rowmill("plugin", "inspect", plugin).stdout.splitlines()[1]
        setting_names = set(re.findall(r"\w+", settings_line)[1:])
        assert setting_names == settings.get("properties", {}).keys()


def test_help_shows_examples_and_bash_completion_completes_commands():
    assert "rowmill init shop.yaml" in run_rowmill("--help").stdout
    script = run_rowmill("completions", "bash").stdout
    completion_command = 'COMP_WORDS=(rowmill ver); COMP_CWORD=1; _rowmill rowmill ver rowmill; echo "$COMPREPLY"'
    assert subprocess.check_output(["bash"], input=f"{script}\n{completion_command}", text=True) == "verify\n"


@pytest.mark.servers("8.4")
def test_tutorial_commands_produce_documented_output(dedicated_server, search, tmp_path):
    """Runs `sh` blocks with a shared environment and `sql` blocks in MySQL. Each `text` block must be in the last output."""
    server = dedicated_server()
    source_database = server.open_session()
    last_output = ""
    text = (ROOT / "docs/tutorial.md").read_text()
    text = text.replace("localhost:3306", f"127.0.0.1:{server.port}").replace("http://localhost:9200", search.url)
    env = {"PATH": f"{BINARY.parent}:{os.environ['PATH']}", "HOME": os.environ["HOME"]}
    try:
        for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
            if language == "sql":
                source_database(block)
            elif language == "sh":
                env.update(re.findall(r"^export (\w+)='?([^'\s]+)", block, re.MULTILINE))
                # A background process must not keep the stdout pipe open.
                block = block.replace(
                    " &\n",
                    " > /dev/null 2>&1 &\necho $! > pid\nuntil rowmill status shop.yaml | grep -q 'behind$'; do sleep 0.1; done\n",
                )
                result = subprocess.run(
                    ["bash", "-e"],
                    input=block.replace("kill %1", "kill $(cat pid)"),
                    cwd=tmp_path,
                    env=env,
                    capture_output=True,
                    text=True,
                    timeout=120,
                )
                assert result.returncode == 0, result.stdout + result.stderr
                last_output = result.stdout
            elif language == "text":
                fragments = [fragment.strip() for line in block.splitlines() for fragment in line.split("…")]
                assert all(fragment in last_output for fragment in fragments), last_output
    finally:
        subprocess.run("kill $(cat pid)", shell=True, cwd=tmp_path, capture_output=True)
        search("DELETE", "/bikes*,stations*")


def extract_packages(directory, env):
    """Packages the crates as for a registry. Returns the arguments that install them from `directory`."""
    packages = [f"--package={name}" for name in ("rowmill", "rowmill-core", "rowmill-sql")]
    build.run_command("cargo", "package", "--quiet", "--locked", "--no-verify", "--allow-dirty", *packages, env=env)
    host_crate, *library_crates = sorted((ROOT / env["CARGO_TARGET_DIR"]).glob("package/*.crate"))
    for crate in (host_crate, *library_crates):
        with tarfile.open(crate) as archive:
            archive.extractall(directory, filter="data")
    lock_file = directory / host_crate.stem / "Cargo.lock"
    lock_file.write_text(
        re.sub(r'(name = "rowmill-\w+"\n.*\n)source = .*\nchecksum = .*\n', r"\1", lock_file.read_text())
    )
    patches = [
        f"--config=patch.crates-io.{crate.stem.rsplit('-', 1)[0]}.path='{directory / crate.stem}'"
        for crate in library_crates
    ]
    return [f"--path={directory / host_crate.stem}", *patches]


@pytest.mark.servers("8.4")
@pytest.mark.timeout(1200)
@pytest.mark.huge
@pytest.mark.parametrize("install_source", ["git", "package"])
def test_cargo_installed_binary_runs_outside_checkout(source_database, search, unique_name, pipeline, install_source):
    with build.clone_target_directory() as env:
        source_arguments = ["--git", ROOT.as_uri(), "rowmill"]
        if install_source == "package":
            source_arguments = extract_packages(pipeline.directory, env)
        build.run_command(
            "cargo",
            "install",
            "--quiet",
            "--locked",
            "--root",
            pipeline.directory,
            *source_arguments,
            *build.FAST_BUILD_OPTIONS,
            env=env,
        )
    pipeline.binary = pipeline.directory / "bin/rowmill"
    load_outlets(source_database, 100)
    pipeline.use_example(
        "outlets-joined", "start: snapshot", MYSQL_URL=source_database.url, SEARCH_URL=search.url, TARGET=unique_name
    ).run_once(cwd=pipeline.directory)
    assert find_document_differences(source_database, "expected_joined", search, unique_name) == []
    result = run_rowmill("plugin", "new", "mine", "--lang", "rust", binary=pipeline.binary, cwd=pipeline.directory)
    assert result.returncode == 0
    assert (pipeline.directory / "mine/sdk/rust/src/lib.rs").read_text() == (ROOT / "guest-sdk/src/lib.rs").read_text()
