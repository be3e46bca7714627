//! Conversions of 16-bit floats, which AMD's library exports for the host's code.

/// Older versions of clang call this and its inverse for `_Float16` on the host.
#[unsafe(no_mangle)]
extern "C" fn __gnu_h2f_ieee(half: u16) -> f32 {
    let exponent = i32::from(half >> 10 & 0x1f);
    let fraction = f32::from(half & 0x3ff);
    let magnitude = match exponent {
        0 => fraction * power_of_two(-24),
        31 if fraction == 0.0 => f32::INFINITY,
        31 => f32::NAN,
        _ => (1024.0 + fraction) * power_of_two(exponent - 25),
    };
    if half >> 15 == 0 { magnitude } else { -magnitude }
}

#[unsafe(no_mangle)]
extern "C" fn __gnu_f2h_ieee(float: f32) -> u16 {
    let exponent = ((float.to_bits() >> 23 & 0xff) as i32 - 127).max(-14);
    let magnitude = match exponent {
        _ if float.is_nan() => 0x7e00,
        16.. => 0x7c00,
        // A fraction that rounds up to 2,048 carries into the exponent, as it should.
        _ => {
            let steps = (float.abs() * power_of_two(10 - exponent)).round_ties_even();
            (((exponent + 14) as u16) << 10) + steps as u16
        }
    };
    u16::from(float.is_sign_negative()) << 15 | magnitude
}

fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halves_convert_both_ways() {
        for half in (0..=u16::MAX).filter(|half| half & 0x7fff <= 0x7c00) {
            assert_eq!(__gnu_f2h_ieee(__gnu_h2f_ieee(half)), half);
        }
        let floats = [1.0, -2.0, 2049.0, 2051.0, 65519.0, 65520.0, 6e-8, 2e-8, f32::NAN];
        let halves = [0x3c00, 0xc000, 0x6800, 0x6802, 0x7bff, 0x7c00, 1, 0, 0x7e00];
        assert_eq!(floats.map(|float| __gnu_f2h_ieee(float)), halves);
    }
}
