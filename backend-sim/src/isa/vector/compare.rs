//! The table of comparisons.

use super::formula::Lane;
use super::table::{Form, Table};
use crate::isa::float::{Float, Half, class};

/// The low bits of an opcode say which of less, equal, greater and unordered make it true.
const INTEGER: [&str; 8] = ["f", "lt", "eq", "le", "gt", "ne", "ge", "t"];
const REAL: [&str; 16] = [
    "f", "lt", "eq", "le", "gt", "lg", "ge", "o", "u", "nge", "nlg", "ngt", "nle", "neq", "nlt",
    "tru",
];

pub fn fill(t: &mut Table) {
    classes::<f32>(t, 0x10, "f32");
    classes::<f64>(t, 0x12, "f64");
    classes::<Half>(t, 0x14, "f16");
    family(t, 0x20, "f16", &REAL, Half::wide);
    family(t, 0x40, "f32", &REAL, |value: f32| value);
    family(t, 0x60, "f64", &REAL, |value: f64| value);
    family(t, 0xa0, "i16", &INTEGER, |value: i16| value);
    family(t, 0xa8, "u16", &INTEGER, |value: u16| value);
    family(t, 0xc0, "i32", &INTEGER, |value: i32| value);
    family(t, 0xc8, "u32", &INTEGER, |value: u32| value);
    family(t, 0xe0, "i64", &INTEGER, |value: i64| value);
    family(t, 0xe8, "u64", &INTEGER, |value: u64| value);
}

fn family<T: Lane, Key: PartialOrd>(
    t: &mut Table,
    first: u32,
    suffix: &str,
    conditions: &[&str],
    key: impl Fn(T) -> Key + Copy + Send + Sync + 'static,
) {
    for (bits, condition) in (0..).zip(conditions) {
        let [less, equal, greater, unordered] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
        let name = format!("v_cmp_{condition}_{suffix}");
        t.fast(first + bits, &name, move |a: T, b: T| {
            let lt = key(a) < key(b);
            let eq = key(a) == key(b);
            let gt = key(a) > key(b);
            less & lt | equal & eq | greater & gt | unordered & !(lt | eq | gt)
        });
        t.like(first + bits + 0x10, &name.replace("cmp", "cmpx"), &name).form(Form::WritesExec);
    }
}

fn classes<F: Float + Lane>(t: &mut Table, code: u32, suffix: &str) {
    let name = format!("v_cmp_class_{suffix}");
    t.add(code, &name, |value: F, mask: u32| mask >> class(value) & 1 == 1);
    t.like(code + 1, &name.replace("cmp", "cmpx"), &name).form(Form::WritesExec);
}
