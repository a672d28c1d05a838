fn main() -> std::process::ExitCode {
    keyway::run()
}
