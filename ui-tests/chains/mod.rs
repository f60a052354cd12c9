//! Random chains of ops and layers: each right one compiles with no cast, and each wrong one fails before it runs.

mod generate;

use std::path::PathBuf;

use generate::{Chain, HEADER};
use shapewise::Rng;

const CHAINS: usize = 300;

/// A program that runs these functions, which have a line each.
fn write(name: &str, chains: &[&Chain], function: fn(&Chain) -> &str) -> PathBuf {
    let functions: String = chains.iter().map(|chain| format!("{}\n", function(chain))).collect();
    let calls: String = chains.iter().map(|chain| format!("run(chain_{}); ", chain.number)).collect();
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("chains");
    std::fs::create_dir_all(&folder).unwrap();
    let path = folder.join(name);
    std::fs::write(&path, format!("{HEADER}{functions}fn main() {{ {calls}}}\n")).unwrap();
    path
}

/// Those of `chains` whose mistake no error points at. With a case that `passes`, trybuild builds, and otherwise checks.
fn unrefused<'a>(chains: &[&'a Chain], passes: Option<&str>) -> Vec<&'a Chain> {
    let path = write("wrong.rs", chains, |chain| &chain.wrong);
    let tests = trybuild::TestCases::new();
    passes.iter().for_each(|case| tests.pass(case));
    tests.compile_fail(&path);
    drop(tests);
    let errors = std::fs::read_to_string(path.with_extension("stderr")).unwrap();
    for line in errors.lines().filter(|line| line.starts_with("error")) {
        let is_ours = line.starts_with("error[E0277]") || line.starts_with("error[E0080]");
        assert!(is_ours && !line.contains("the trait bound"), "{line}");
    }
    let lines = (HEADER.lines().count() + 1..).zip(chains);
    lines
        .filter(|(line, _)| !errors.contains(&format!("wrong.rs:{line}:")))
        .map(|(_, &chain)| chain)
        .collect()
}

#[test]
fn right_chains_compile_and_wrong_ones_do_not() {
    if crate::run_in_a_child(true) {
        return;
    }
    let rng = &mut Rng::new(0);
    let chains: Vec<Chain> = (0..CHAINS).map(|number| Chain::random(number, rng)).collect();
    let chains: Vec<&Chain> = chains.iter().collect();
    trybuild::TestCases::new().pass(write("right.rs", &chains, |chain| &chain.right));

    let mut left = unrefused(&chains, None);
    assert!(left.len() < CHAINS / 4, "{} mistakes pass `cargo check`", left.len());
    // rustc reports a failing constant once, however many chains come to it. If all that are left build, trybuild fails.
    while !left.is_empty() {
        let still_left = unrefused(&left, Some("ui-tests/build/passes.rs"));
        assert!(still_left.len() < left.len(), "no error points at {}", left[0].wrong);
        left = still_left;
    }
}
