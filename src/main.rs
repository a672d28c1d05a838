/// With glibc's allocator, the ids that `exactly_once` keeps leave the heap full of holes, which slows every request.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    keyway::run()
}
