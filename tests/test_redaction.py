"""Every secret here is made up."""

import json
import random
import subprocess
import sys

import pytest

from stagewatch.diagnosis.evidence import Call, Frame, NodeEvidence, Process, RankEvidence, Thread
from stagewatch.redaction import MASK, Redactor, redact_command
from stagewatch.secret_rules import is_secret

RANDOM = "q7Zp2Lk9Xw4Vb8Nm3Rt6"
SECRET_SETTINGS = """
    HF_TOKEN=value WANDB_API_KEY=value AWS_SECRET_ACCESS_KEY=/q7Zp2Lk9Xw4Vb8Nm PGPASSWORD=123456
    db_pass=value APIKEY=value apiKey=value MY_SERVICE_TOKEN=value HF_TOKEN_WRITE=value TOKEN=value
    STRIPE_KEY=open-sesame OPENAI_KEY_2=q7Zp2Lk9Xw CACHE_TOKEN=value SLACK_WEBHOOK_URL=https://a/b
    DB_PASSWORD_PROD=value MYSQL_PWD=value NCCL_AUTH=value --wandb-key=value SENTRY_DSN=value
    GITHUB_PAT=value AWS_ACCESS_KEY_ID=value KEY=q7Zp2Lk9Xw PASSWORD=/usr/bin
"""
HARMLESS_SETTINGS = """
    MAX_TOKENS=100000 TOKENIZERS_PARALLELISM=false PWD=/tmp/a1b2c3d4e5f6g7 SSH_AUTH_SOCK=/tmp/a
    EOS_TOKEN_ID=128001 SORT_KEY=reduce PAD_TOKEN=endoftext --eos-token=</s> THINK_TOKEN=<think>
    --text-key=content CACHE_KEY=q7Zp2Lk9Xw4Vb8Nm BEST_KEY=val/top1 HF_TOKEN_PATH=/run/token
    PASSWORD_FILE=pw.txt GOOGLE_APPLICATION_CREDENTIALS=/etc/gcp.json SSH_KEY=~/.ssh/id_rsa
    HF_HUB_DISABLE_IMPLICIT_TOKEN=1 --use-auth-token=train.py TOKEN_DROPOUT=0.1 KEY_DIM=128
    --token-mixing=multi-head STOP_TOKEN=50256 HF_TOKEN= MONKEY=patched AUTHOR=somebody
    DATA_KEY=shards/train-0001.tar TARGET_TOKEN=128001 --tokenizer=gpt2 --secret-name=db
"""


@pytest.mark.parametrize("setting", SECRET_SETTINGS.split())
def test_secret_settings(setting):
    assert is_secret(*setting.split("="))


@pytest.mark.parametrize("setting", HARMLESS_SETTINGS.split())
def test_harmless_settings(setting):
    name, value = setting.split("=")
    assert Redactor({name: value}).value(name, value) == value


# The part between « and » is what must be masked.
SHELL_LINES = [
    "export HF_TOKEN=«first-value»; export HF_TOKEN=«second-value»",
    r"export DB_PASSWORD=«pa\$\$\ word-one» && run",
    r'export DB_PASSWORD="«say \"open\" \$esame»" EPOCHS=3',
    r"export DB_PASSWORD='«it'\''s-hidden»'",
    "export DB_PASSWORD='«$ecret-word»'",
    'export "DB_PASSWORD=«two long words»"',
    "export API_KEY=«${API_KEY:-fallback-value}»",
    "run --password=«sword(fish» x",
    "PGPASSWORD=«swordfish» psql -h db",
    "huggingface-cli login --token \\\n  «made-up-value» --add-to-git-credential",
    "wandb login --relogin «0123456789abcdef»",
    "wandb login «0123456789abcdef»",
    "wandb login  '«0123456789abcdef»'",
    "docker login -u me -p «made-up-value» registry.invalid",
    "echo «made-up-value» | docker login --password-stdin",
    "aws configure set aws_secret_access_key «made/up+value0123456789»",
    "pip install -i https://me:«made-up-value»@index.invalid/simple x",
    "git clone https://me:«with/a/slash»@git.invalid/a.git@main",
    "git clone https://me@corp.invalid:«p@ss/word»@git.invalid/a.git",
    f"git clone https://«{RANDOM}»@git.invalid/a.git",
    "export STORE=redis://:«made-up-value»@cache:6379/0",
    "psql 'postgresql://db/x?user=me&password=«swordfish»&ssl=1'",
    "curl -u me:«swordfish» -H 'X-Api-Key: «made-up-value»' -o out",
    'curl -H "Authorization: Bearer «made-up-value»" -d "token=«another-one»" -o "out"',
]
OUTPUT_LINES = [
    'login(token="«hf_madeup»", new_session=False)',
    f'login("«hf_{RANDOM}»")',
    f"401 for key «sk-proj-{RANDOM}».",
    'os.environ["WANDB_API_KEY"] = "«made-up»"',
    'password: str = "«swordfish»"',
    f'wandb.login(key="«{RANDOM}»")',
    'requests.get(url, auth=("me", "«swordfish»"))',
    "Namespace(lr=0.1, hf_token='«swordfish»', eos_token='</s>')",
    '--config {"lr":1,"secret":"«swordfish»","auth":{"password":"«a b»"}}',
    r'{"config": "{\"secret\": \"«swordfish»\"}"}',
    "Command '['curl', '-u', 'me:«swordfish»', '--token', '«made-up-value»']' failed",
    "GET https://b.invalid/a?X-Amz-Credential=«AB%2F2026»&X-Amz-Signature=«0123abcd»&x=1",
    "GET https://b.invalid/a?sv=2024&sig=«ab%2Bcd%3D» failed",
    "host=db password=«swordfish» dbname=runs",
    "Server=db;Pwd=«swordfish»;Port=1",
    "+ export MY_TOKEN=«swordfish»",
    "  api_key: «made-up-0123»",
    "{'Authorization': 'Basic «bWU6c3dvcmRmaXNo»'}",
    "POST https://hooks.slack.com/services/«T000/B000/madeup»",
    'connect(password="«cut in the mid»',
]
HARMLESS_LINES = [
    'export HF_TOKEN=$(cat ~/.token) API_KEY="$OTHER_KEY" PASSWORD=${PASSWORD}',
    "export EOS_TOKEN_ID=128001 SORT_KEY=reduce",
    'git clone https://me:${TOKEN}@git.invalid/a.git && curl -u "$USER:$PASS"',
    "pip install git+ssh://git@git.invalid:org/a.git@v1 https://host:8080/a@b",
    "docker run -u 1000:1000 -p 80:80 image && python -u train.py && mkdir -p out",
    "from huggingface_hub import hf_hub_download; pip install hf_transfer sk-learn",
]
HARMLESS_OUTPUT = [
    "step 10 | loss: 2.31 | tokens/s: 51234 | ms/token: 12.345678 | backward pass: 120.5ms",
    "login(token=args.hf_token, password=password)",
    'token = os.environ["HF_TOKEN"]',
    "api_key = get_key()",
    "self.norm_key = Qwen2RMSNorm(size); secrets = {**a, **b}",
    "sorted(items, key=lambda item: item.size)",
    "def connect(password: str, token: Optional[str] = None):",
    'headers = {"Authorization": f"Bearer {token}"}',
    'password = input("password: ") + "x"',
    "KeyError: 'model.layers.0.self_attn.k_proj.weight'",
    "missing key: model.layers.10.mlp.weight, key='my-first-run'",
    "{'token': 'hello', 'token_id': 31373, 'pred_token': ' world'}",
    "error: argument --hf-token: expected one argument; pass --token explicitly",
    "Invalid password: expected a text. Bearer tokens expire; run wandb login again",
    "commit 3f9a1c0b7d2e4f6a8b9c0d1e2f3a4b5c6d7e8f90 at http://[::1]:80/a@b",
]


def unmarked(line):
    return line.replace("«", "").replace("»", "")


def expected(line):
    first, *rest = line.split("«")
    return first + "".join(MASK + part.partition("»")[2] for part in rest)


@pytest.mark.parametrize("line", SHELL_LINES + HARMLESS_LINES)
def test_shell_lines(line):
    masked = Redactor().text(unmarked(line), setting=True)
    assert masked == expected(line) == Redactor().text(masked, setting=True)


@pytest.mark.parametrize("line", OUTPUT_LINES + HARMLESS_LINES + HARMLESS_OUTPUT)
def test_logs_and_source_lines(line):
    masked = Redactor().text(unmarked(line))
    assert masked == expected(line) == Redactor().text(masked)


@pytest.mark.parametrize("line", [line for line in SHELL_LINES if "DB_PASSWORD" in line])
def test_a_value_is_learnt_as_the_shell_reads_it(line):
    script = unmarked(line).removesuffix(" && run") + '; printf %s "$DB_PASSWORD"'
    value = subprocess.check_output(["bash", "-c", script], text=True)
    redactor = Redactor()
    redactor.learn(shell=[unmarked(line)])
    assert redactor.text(f"got {value} here") == f"got {MASK} here"


def test_arguments():
    marked = ["--hf-token", "«a b;c»", "--api_key=«d e»", "log.password=«f»", "--max-tokens", "9"]
    marked += ["--push-token", "--lr", "1", "-u", "me:«ghi»", '{"secret": "«j»"}', "db://me:«k»@h"]
    marked += ["sh", "-c", "API_KEY=«l» fetch --token «m» --out=x"]
    assert Redactor().arguments(map(unmarked, marked)) == list(map(expected, marked))
    assert redact_command(["a b", "--token", "c"]) == f"'a b' --token {MASK}"


def test_a_learnt_secret_is_masked_in_the_forms_that_programs_print():
    secret = 'sword"fish/ü1'
    redactor = Redactor(
        {"PASSWORD": secret, "STORE": "db://me:a%2Fb-c-d@h", "SSH_KEY": "1st-line\n2"}
    )
    redactor.learn(arguments=["--token", "an-argument"])
    for printed in (secret, json.dumps(secret)[1:-1], "sword%22fish%2F%C3%BC1", secret[:9]):
        assert redactor.text(f"saw {printed}") == f"saw {MASK}"
    assert redactor.text("a/b-c-d 1st-line an-argument 2") == f"{MASK} {MASK} {MASK} 2"


def test_a_printed_private_key_is_masked_and_its_lines_still_count():
    lines = ["-----BEGIN PRIVATE KEY-----", RANDOM * 3, "ab==", "-----END PRIVATE KEY-----"]
    assert Redactor().lines(lines) == [lines[0], MASK, "", lines[3]]


def test_evidence_loses_its_secrets_and_keeps_its_meaning():
    variables = {"password": '"a"', "key": '"layers.0.weight"', "token": "5", "mode": '"running"'}
    frame = Frame(function="f", file="bad\udcff.py", locals=dict(variables))
    process = Process(state="running", command="train running", samples=[[Thread(frames=[frame])]])
    evidence = NodeEvidence(ranks=[RankEvidence(process=process)])
    Redactor({"PASSWORD": "running"}).scrub(evidence)
    assert process.state == "running"
    assert evidence.to_json().count(b"running") == 1
    assert frame.locals == variables | {"password": MASK, "mode": f'"{MASK}"'}


@pytest.mark.parametrize("name", ["SORT_KEY", "PASSWORD"])
def test_no_variable_blanks_what_the_diagnosis_reasons_on(name):
    frame = Frame(function="all_reduce", file="reduce.py", source="dist.all_reduce(x)")
    rank = RankEvidence(calls=[Call("all_reduce", "0", 1, "blocked")], sites=[[frame]])
    evidence = NodeEvidence(ranks=[rank])
    before = evidence.to_json()
    assert Redactor({name: "reduce"}).scrub(evidence).to_json() == before


@pytest.mark.slow
def test_no_pattern_is_quadratic():
    """Each text takes a fraction of a second, and would take many minutes if one were."""
    marks = " ".join(map(unmarked, SHELL_LINES + OUTPUT_LINES)) + " -----BEGIN\n"
    pieces = [*"a-1\"'\\),@:={ ", "key=", 'token="', "password=", "://a:", "eyJ", "sk-", "-u"]
    pieces += ["login ", "echo a|", "auth=('", "\x1f--token", "PRIVATE KEY-----", "export '"]
    pieces += [".-u", "$key"]
    choose = random.Random(1).choices
    units = pieces + ["".join(choose(pieces, k=2)) for _ in range(20)]
    code = (
        "import json, sys; from stagewatch.redaction import Redactor\n"
        "marks, units = json.load(sys.stdin)\n"
        "for n, unit in enumerate(units):\n"
        "    Redactor().text(marks + 'token=' + unit * (60_000 // len(unit)), setting=n % 2 == 0)"
    )
    given = json.dumps([marks, units])
    subprocess.run([sys.executable, "-c", code], input=given, text=True, check=True, timeout=120)
