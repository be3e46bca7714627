//! Turns a message into the text that the vendor's runtime prints for it.
//!
//! Both leave each conversion to the C library, and so does this. A format is the kernel's bytes, so only
//! a conversion that has been built anew from its checked parts is passed on.

use std::ffi::{CStr, CString};
use std::fmt::Write;

use super::{Kind, Message};
use crate::limits::PRINT_BYTES;

/// The argument of one conversion.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    /// For a conversion of an `int`, a `long long` or a pointer.
    Word(u64),
    /// For one of a `double`.
    Real(f64),
    /// For `%s`.
    String(&'a CStr),
}

/// Appends what `snprintf` makes of a format that is one conversion, and that takes just this value.
pub type Converter<'a> = &'a mut dyn FnMut(&CStr, Value<'_>, &mut Vec<u8>);

/// The arguments that are left.
trait Arguments {
    fn word(&mut self) -> Option<u64>;
    fn string(&mut self) -> Option<CString>;
}

impl Message {
    /// Whether it is for stderr.
    pub fn is_error(&self) -> bool {
        match self.kind {
            Kind::CudaAssertion => true,
            Kind::HipPrintf => self.body.first().is_some_and(|control| control & 1 == 1),
            Kind::CudaPrintf => false,
        }
    }

    /// Whether its end may have been cut off.
    pub fn is_cut(&self) -> bool {
        self.body.len() >= PRINT_BYTES
    }

    /// Appends its text.
    pub fn print(&self, convert: Converter<'_>, text: &mut Vec<u8>) {
        match self.kind {
            Kind::CudaPrintf => {
                let (format, args) = split_tagged(&self.body);
                print(&format, &mut args.into_iter(), convert, text);
            }
            Kind::CudaAssertion => _ = print_assertion(&self.body, text),
            Kind::HipPrintf => {
                let mut words = Padded(self.body.get(8..).unwrap_or_default());
                let format = words.string().unwrap_or_default();
                print(format.as_bytes(), &mut words, convert, text);
            }
        }
    }
}

fn print(mut format: &[u8], args: &mut dyn Arguments, convert: Converter<'_>, text: &mut Vec<u8>) {
    while let Some(at) = format.iter().position(|&byte| byte == b'%') {
        text.extend_from_slice(&format[..at]);
        let rest = &format[at + 1..];
        let ends = |byte: &u8| *byte == b'%' || byte.is_ascii_alphabetic() && !SIZES.contains(byte);
        let (conversion, after) = rest.split_at(rest.iter().position(ends).map_or(0, |at| at + 1));
        if conversion == b"%" {
            text.push(b'%');
        } else if print_conversion(conversion, args, convert, text).is_none() {
            text.extend_from_slice(&format[at..=at + conversion.len()]);
        }
        format = after;
    }
    text.extend_from_slice(format);
}

const SIZES: &[u8] = b"hlLzjt";

/// Takes what follows a `%`. Gives `None` if that is no conversion, or lacks an argument.
fn print_conversion(
    conversion: &[u8],
    args: &mut dyn Arguments,
    convert: Converter<'_>,
    text: &mut Vec<u8>,
) -> Option<()> {
    let (&letter, mut rest) = conversion.split_last()?;
    let mut spec = format!("%{}", take(&mut rest, |byte| b"-+ #0'".contains(byte)));
    // A negative width reads as the flag that it stands for.
    if let Some(width) = number(&mut rest, args)? {
        write!(spec, "{width}").ok()?;
    }
    if let Some(after) = rest.strip_prefix(b".") {
        rest = after;
        let precision = number(&mut rest, args)?.unwrap_or(0);
        if precision >= 0 {
            write!(spec, ".{precision}").ok()?;
        }
    }
    let size = take(&mut rest, |byte| SIZES.contains(byte));
    let string;
    let value = match letter {
        b's' => {
            string = args.string()?;
            Value::String(&string)
        }
        b'c' | b'p' => Value::Word(args.word()?),
        b'd' | b'i' | b'o' | b'u' | b'x' | b'X' => {
            spec += if matches!(size, "" | "h" | "hh") { size } else { "ll" };
            Value::Word(args.word()?)
        }
        b'a' | b'A' | b'e'..=b'g' | b'E'..=b'G' => Value::Real(f64::from_bits(args.word()?)),
        b'n' => return args.word().map(drop),
        _ => return None,
    };
    spec.push(letter.into());
    let spec = CString::new(spec).ok().filter(|_| rest.is_empty())?;
    convert(&spec, value, text);
    Some(())
}

/// Takes the leading bytes of a set of ASCII ones.
fn take<'a>(bytes: &mut &'a [u8], is_in_set: impl Fn(&u8) -> bool) -> &'a str {
    let (taken, rest) = bytes.split_at(bytes.iter().take_while(|byte| is_in_set(byte)).count());
    *bytes = rest;
    str::from_utf8(taken).unwrap_or_default()
}

/// Takes a width or a precision, if there is one.
fn number(bytes: &mut &[u8], args: &mut dyn Arguments) -> Option<Option<i32>> {
    let number = if let Some(rest) = bytes.strip_prefix(b"*") {
        *bytes = rest;
        args.word()? as i32
    } else {
        match take(bytes, u8::is_ascii_digit) {
            "" => return Some(None),
            digits => digits.parse().unwrap_or(i32::MAX),
        }
    };
    Some(Some(number.clamp(-(PRINT_BYTES as i32), PRINT_BYTES as i32)))
}

fn print_assertion(body: &[u8], text: &mut Vec<u8>) -> Option<()> {
    let (numbers, strings) = body.split_first_chunk::<28>()?;
    let [line, bx, by, bz, tx, ty, tz] =
        std::array::from_fn(|at| u32::from_le_bytes(numbers.as_chunks().0[at]));
    let mut strings = strings.split(|&byte| byte == 0);
    let [file, function, condition] = [(); 3].map(|()| strings.next().unwrap_or_default());
    let place = format!("block: [{bx},{by},{bz}], thread: [{tx},{ty},{tz}] Assertion `");
    text.extend([file, format!(":{line}: ").as_bytes()].concat());
    text.extend([function, b": "].concat().into_iter().filter(|_| !function.is_empty()));
    text.extend([place.as_bytes(), condition, b"` failed.\n"].concat());
    Some(())
}

enum Tagged {
    Word(u64),
    String(CString),
}

/// Takes the arguments out of a format that has them within it.
fn split_tagged(mut body: &[u8]) -> (Vec<u8>, Vec<Tagged>) {
    let mut format = Vec::new();
    let mut args = Vec::new();
    loop {
        let at = body.iter().position(|&byte| byte == 0).unwrap_or(body.len());
        format.extend_from_slice(&body[..at]);
        body = match &body[at..] {
            [0, 1, rest @ ..] => {
                let Some((&word, rest)) = rest.split_first_chunk() else { break };
                args.push(Tagged::Word(u64::from_le_bytes(word)));
                rest
            }
            [0, 2, rest @ ..] => {
                let string = until_zero(rest);
                let rest = rest.get(string.count_bytes() + 1..).unwrap_or_default();
                args.push(Tagged::String(string));
                rest
            }
            _ => break,
        };
    }
    (format, args)
}

fn until_zero(bytes: &[u8]) -> CString {
    CString::new(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).unwrap_or_default()
}

impl Arguments for std::vec::IntoIter<Tagged> {
    fn word(&mut self) -> Option<u64> {
        if let Tagged::Word(word) = self.next()? { Some(word) } else { None }
    }

    fn string(&mut self) -> Option<CString> {
        Some(if let Tagged::String(string) = self.next()? { string } else { c"(null)".into() })
    }
}

/// Arguments that each fill whole words.
struct Padded<'a>(&'a [u8]);

impl Arguments for Padded<'_> {
    fn word(&mut self) -> Option<u64> {
        let (&word, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(word))
    }

    fn string(&mut self) -> Option<CString> {
        let string = (!self.0.is_empty()).then(|| until_zero(self.0))?;
        self.0 = self.0.get((string.count_bytes() + 1).next_multiple_of(8)..).unwrap_or_default();
        Some(string)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(kind: Kind, parts: &[&[u8]]) -> String {
        let show: Converter<'_> = &mut |spec, value, text| {
            text.extend(format!("<{} {value:?}>", spec.to_string_lossy()).bytes())
        };
        let mut text = Vec::new();
        Message { kind, body: parts.concat().into() }.print(show, &mut text);
        String::from_utf8(text).unwrap()
    }

    fn word(word: i64) -> Vec<u8> {
        [&[0, 1], &word.to_le_bytes()[..]].concat()
    }

    #[test]
    fn each_conversion_is_built_anew_with_its_argument() {
        let real = word(1.5_f64.to_bits() as i64);
        let parts: &[&[u8]] = &[
            b"%% %+*",
            &word(-7),
            b".*",
            &word(-1),
            b"zu",
            &word(3),
            b" %ls\0\x02ab\0 %.Lf",
            &real,
            b" %s",
            &word(0),
        ];
        let wanted =
            r#"% <%+-7llu Word(3)> <%s String("ab")> <%.0f Real(1.5)> <%s String("(null)")>"#;
        assert_eq!(text(Kind::CudaPrintf, parts), wanted);
    }

    #[test]
    fn what_could_harm_the_process_never_reaches_the_c_library() {
        for format in ["%1$s", "%n", "%m", "%", "%5", "%d", "%é", "%.*.*d"] {
            assert_eq!(text(Kind::CudaPrintf, &[format.as_bytes()]), format);
        }
        assert_eq!(text(Kind::CudaPrintf, &[b"%1$d", &word(1)]), "%1$d");
        let wide = text(Kind::CudaPrintf, &[b"%99999999999d", &word(1)]);
        assert_eq!(wide, format!("<%{PRINT_BYTES}d Word(1)>"));
    }

    #[test]
    fn amds_strings_fill_whole_words() {
        let parts: &[&[u8]] =
            &[&[0; 8], b"%s%n%hd\0", b"12345678\0.......", &[9; 8], &5_u64.to_le_bytes()];
        assert_eq!(text(Kind::HipPrintf, parts), r#"<%s String("12345678")><%hd Word(5)>"#);
    }

    #[test]
    fn an_assertion_reads_as_nvidias() {
        let numbers = [4_u32, 1, 2, 3, 5, 6, 7].map(u32::to_le_bytes).concat();
        assert_eq!(
            text(Kind::CudaAssertion, &[&numbers, b"a.cu\0void f()\0t < 100\0"]),
            "a.cu:4: void f(): block: [1,2,3], thread: [5,6,7] Assertion `t < 100` failed.\n"
        );
    }
}
