//! What a C++ kernel's name says about its parameters.

use cpp_demangle::Symbol;

/// For each parameter, whether it is a pointer. Gives `None` for a name that is not a mangled one.
pub fn pointer_parameters(name: &str) -> Option<Vec<bool>> {
    let text = Symbol::new(name).ok()?.demangle().ok()?;
    let mut parameters = Vec::new();
    let mut rest = text.strip_suffix(')')?;
    let mut depth = 0_u32;
    // The list is read from its end, since the kernel's own name may have brackets in it.
    for (at, letter) in text[..rest.len()].char_indices().rev() {
        match letter {
            ',' | '(' if depth == 0 => {
                let mut words = rest[at + 1..].split(' ').rev();
                let last = words.find(|word| !["const", "volatile", "restrict"].contains(word));
                parameters.insert(0, last.is_some_and(|word| word.ends_with('*')));
                rest = &rest[..at];
                if letter == '(' {
                    return Some(parameters);
                }
            }
            ')' | '>' | '}' | ']' => depth += 1,
            '(' | '<' | '{' | '[' => depth = depth.checked_sub(1)?,
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pointers_themselves_count() {
        for (name, expected) in [
            ("_Z4keepmPm", Some(vec![false, true])),
            ("_Z4fillPKiS0_i", Some(vec![true, true, false])),
            ("_Z3putIPiEvT_4PairIS0_S0_E", Some(vec![true, false])),
            ("_ZN12_GLOBAL__N_13runEPVf", Some(vec![true])),
            ("saxpy", None),
        ] {
            assert_eq!(pointer_parameters(name), expected, "{name}");
        }
    }
}
