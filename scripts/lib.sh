# shellcheck shell=bash
# What the scripts share: the repository's root, a cache, and ways to install what is missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/keyway
export PATH=$PATH:$HOME/.cargo/bin

fail() {
  echo "$*" >&2
  exit 1
}

# need COMMAND:DEBIAN_PACKAGE...  Installs with apt where it can, and otherwise says what is missing.
need() {
  local pair missing=() sudo=()
  for pair in "$@"; do
    PATH=$PATH:/usr/sbin command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  if ! command -v apt-get >/dev/null || ! "${sudo[@]}" apt-get update -qq >&2 ||
    ! "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2; then
    fail "Please install these (Debian's names): ${missing[*]}"
  fi
}

# librdkafka and jemalloc are built from source, and OpenSSL is the system's.
need_rust() {
  command -v cargo >/dev/null || fail "Please install Rust 1.95 or later: https://rustup.rs"
  need gcc:gcc g++:g++ make:make pkg-config:pkg-config
  pkg-config --atleast-version 3 openssl || need openssl-headers:libssl-dev
}

need_java() {
  need javac:default-jdk-headless mvn:maven
  local major
  major=$(java -XshowSettings:properties -version 2>&1 | sed -n 's/.*java.specification.version = //p')
  [ "${major%%.*}" -ge 17 ] || fail "Please install Java 17 or later; this is Java $major"
}

# cached FOLDER FILL WANTED...  Runs FILL FOLDER WANTED... in an empty folder, unless it already holds just these.
cached() {
  local folder=$1 fill=$2
  shift 2
  if [ "$(cat "$folder/complete" 2>/dev/null)" != "$*" ]; then
    rm -rf "$folder"
    mkdir -p "$folder"
    "$fill" "$folder" "$@" >&2 || fail "Could not install $*"
    echo "$*" >"$folder/complete"
  fi
}

# jars NAME GROUP:ARTIFACT:VERSION[:CLASSIFIER]...  Prints a cached folder with these and their dependencies.
jars() {
  cached "$cache/jars/$1" fill_by_maven "${@:2}"
  echo "$cache/jars/$1"
}

fill_by_maven() {
  local dependencies="" coordinates group artifact version classifier
  need_java
  for coordinates in "${@:2}"; do
    IFS=: read -r group artifact version classifier <<<"$coordinates"
    dependencies+="<dependency><groupId>$group</groupId><artifactId>$artifact</artifactId><version>$version</version>"
    dependencies+="${classifier:+<classifier>$classifier</classifier>}</dependency>"
  done
  echo "<project><modelVersion>4.0.0</modelVersion><groupId>local</groupId><artifactId>jars</artifactId>
<version>0</version><packaging>pom</packaging><dependencies>$dependencies</dependencies></project>" >"$1/pom.xml"
  mvn -q -B -f "$1/pom.xml" dependency:copy-dependencies -DoutputDirectory="$1"
}

# venv NAME REQUIREMENT...  Prints the bin folder of a cached Python environment with these packages.
venv() {
  cached "$cache/venv/$1" fill_by_pip "${@:2}"
  echo "$cache/venv/$1/bin"
}

fill_by_pip() {
  need python3:python3
  python3 -c 'import ensurepip' 2>/dev/null || need ensurepip:python3-venv
  python3 -m venv "$1" && "$1/bin/pip" install -q "${@:2}"
}

# npm_tools NAME PACKAGE...  Prints a cached node_modules folder with these packages.
npm_tools() {
  cached "$cache/npm/$1" fill_by_npm "${@:2}"
  echo "$cache/npm/$1/node_modules"
}

fill_by_npm() {
  need node:nodejs npm:npm
  npm install --silent --prefix "$1" "${@:2}"
}

# conda_tools COMMAND:CONDA_PACKAGE...  Puts these on PATH, from conda-forge where they are missing.
conda_tools() {
  local pair missing=() verb=create
  export PATH=$PATH:$cache/conda/bin
  for pair in "$@"; do command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}"); done
  [ ${#missing[@]} -gt 0 ] || return 0
  command -v micromamba >/dev/null || fail "Please install micromamba, or else these (conda-forge's names): ${missing[*]}"
  [ ! -d "$cache/conda/conda-meta" ] || verb=install
  micromamba "$verb" -y -q -p "$cache/conda" -c conda-forge "${missing[@]}" >&2
}

# Starts a cluster that is stopped when the script ends, unless KAFKA_DIR names one that is running.
with_kafka() {
  if [ ! -e "${KAFKA_DIR:-/nonexistent}/brokers" ]; then
    KAFKA_DIR=$(mktemp -d)
    export KAFKA_DIR KAFKA_PORT=${KAFKA_PORT:-18900}
    trap '"$root/scripts/kafka" stop; rm -rf "$KAFKA_DIR"' EXIT
    "$root/scripts/kafka" start >/dev/null
  fi
}

# Sets KEYWAY_BINARY to a build like the released ones, unless it already names one.
need_release_build() {
  if [ -z "${KEYWAY_BINARY:-}" ]; then
    need_rust
    need perl:perl
    cargo build --locked --release --features vendored-openssl --manifest-path "$root/Cargo.toml"
    export KEYWAY_BINARY=${CARGO_TARGET_DIR:-$root/target}/release/keyway
  fi
}

# Sets KEYWAY_RELEASED_BINARY to a build of the commit whose formats every later one must keep.
need_released_build() {
  if [ -z "${KEYWAY_RELEASED_BINARY:-}" ]; then
    cached "$cache/released" fill_by_cargo b2fbd79
    export KEYWAY_RELEASED_BINARY=$cache/released/keyway
  fi
}

# It shares the target folder, so its binary gets another name.
fill_by_cargo() {
  need_rust
  need git:git perl:perl
  git -C "$root" archive "$2" | tar -x -C "$1" &&
    sed -i 's/^\[\[bench\]\]/[[bin]]\nname = "keyway-released"\npath = "src\/main.rs"\n\n&/' "$1/Cargo.toml" &&
    CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target} cargo build --locked --release --bin keyway-released --manifest-path "$1/Cargo.toml" &&
    cp "${CARGO_TARGET_DIR:-$root/target}/release/keyway-released" "$1/keyway"
}
