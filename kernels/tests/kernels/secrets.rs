//! Follows secrets through the shipped PTX, to see that none decides a branch or a global address.

use std::collections::HashSet;
use std::ops::Range;

use evenbeat_kernels::{Kernel, PTX};

/// The number of instructions of each kind that depend on a secret.
#[derive(Debug, Default, PartialEq, Eq)]
struct Dependent {
    branches: usize,
    global_addresses: usize,
    shared_addresses: usize,
}

#[test]
fn keys_data_and_verdicts_show_nothing() {
    // The range is `InstallKeyArgs::key`.
    for (kernel, secret_args) in
        [(Kernel::Seal, 0..0), (Kernel::Open, 0..0), (Kernel::InstallKey, 8..40)]
    {
        let found = trace(body(kernel), secret_args);
        assert_eq!((found.branches, found.global_addresses), (0, 0), "{kernel:?}");
        assert!(found.shared_addresses >= 32, "the trace lost the secrets of {kernel:?}");
    }
}

#[test]
fn the_count_of_used_bytes_decides_no_branch() {
    for kernel in [Kernel::Seal, Kernel::Open] {
        // The range is `Record::used`.
        let found = trace(body(kernel), 56..64);
        assert_eq!(found.branches, 0, "{kernel:?}");
        assert!(found.global_addresses > 0, "the trace lost the count in {kernel:?}");
    }
}

#[test]
fn the_trace_finds_leaks_through_a_loop() {
    let leaky = "
        ld.param.u64 %rd1, [k_param_0];
        ld.param.u64 %rd2, [k_param_0+8];
        $loop:
        ld.global.u64 %rd4, [%rd3+4];
        add.s64 %rd3, %rd1, %rd2;
        { .reg .b32 tmp; mov.b64 {tmp, %r1}, %rd4; }
        setp.eq.s32 %p1, %r1, 0;
        @%p1 bra $loop;";
    assert_eq!(trace(leaky, 0..0), Dependent { branches: 1, ..Dependent::default() });
    assert_eq!(trace(leaky, 8..16).global_addresses, 1);
}

fn body(kernel: Kernel) -> &'static str {
    let (_, rest) =
        PTX.to_str().unwrap().split_once(&format!(".entry {}(", kernel.name())).unwrap();
    rest.split(".entry").next().unwrap()
}

/// Takes as secret those bytes of the argument, and all that is read from memory but for tags and
/// the count of finished blocks. A register that ever holds a secret counts as always holding one.
fn trace(ptx: &str, secret_args: Range<usize>) -> Dependent {
    let mut secret = HashSet::new();
    loop {
        let known = secret.len();
        let mut found = Dependent::default();
        for line in ptx.split([';', '\n']).map(|line| line.trim_start_matches([' ', '\t', '{'])) {
            let Some((operation, operands)) = line.split_once([' ', '\t']) else { continue };
            let holds_secret = |text| registers(text).any(|register| secret.contains(register));
            let address = operands.split(['[', ']']).nth(1).unwrap_or_default();
            if operation.starts_with('@') {
                found.branches += usize::from(holds_secret(operation));
            } else if operation.contains(".shared") {
                found.shared_addresses += usize::from(holds_secret(address));
            } else {
                found.global_addresses += usize::from(holds_secret(address));
            }

            let (results, inputs) = match operands.trim_start().starts_with('{') {
                true => operands.split_once('}'),
                false => operands.split_once(','),
            }
            .unwrap_or_default();
            let is = |prefixes: &[&str]| prefixes.iter().any(|p| operation.starts_with(p));
            let gives_secret = if is(&["ld.param"]) {
                let offset = address.split_once('+').map_or(0, |(_, n)| n.parse().unwrap());
                secret_args.contains(&offset)
            } else if is(&["st.", "@", "ld.acquire", "atom.global.add"]) {
                false
            } else {
                is(&["ld.", "atom."]) || holds_secret(inputs)
            };
            if gives_secret {
                secret.extend(registers(results));
            }
        }
        if secret.len() == known {
            return found;
        }
    }
}

/// The registers in some operands, with the temporary ones that rotations use.
fn registers(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with(|c: char| c.is_ascii_alphabetic()))
}
