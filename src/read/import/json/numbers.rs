//! Parses the numbers in a JSON file without losing digits.

pub fn float(text: &[u8]) -> Option<f64> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// Parses a whole number whose magnitude fits in 64 bits.
#[inline]
pub fn integer(text: &[u8]) -> Option<i128> {
    match text.strip_prefix(b"-") {
        Some(digits) => unsigned(digits).map(|magnitude| -i128::from(magnitude)),
        None => unsigned(text).map(i128::from),
    }
}

#[inline]
fn unsigned(digits: &[u8]) -> Option<u64> {
    if digits.is_empty() {
        return None;
    }
    let mut value = 0_u64;
    for byte in digits {
        let digit = byte.wrapping_sub(b'0');
        if digit > 9 {
            return None;
        }
        value = value.checked_mul(10)?.checked_add(digit.into())?;
    }
    Some(value)
}

/// Parses a whole number that is not negative, even if it is spelled as a float.
pub fn whole_from_text(text: &[u8]) -> Option<u64> {
    unsigned(text).or_else(|| whole_from_float(float(text)?))
}

/// Returns the value as a whole number, even if the file has it in quotes or as a float.
pub fn whole_from_value(value: &serde_json::Value) -> Option<u64> {
    let from_float = || whole_from_float(value.as_f64()?);
    value.as_u64().or_else(from_float).or_else(|| value.as_str()?.parse().ok())
}

/// Accepts `7.0` as 7, since a file that went through a data frame spells whole numbers so.
pub fn whole_from_float(value: f64) -> Option<u64> {
    if value >= 0.0 && value.fract() == 0.0 { Some(value as u64) } else { None }
}

/// Turns the id `7.0` into `7`, as [`whole_from_float`] does for a value.
#[inline]
pub fn without_decimal_zero(id: &[u8]) -> &[u8] {
    id.strip_suffix(b".0").unwrap_or(id)
}

/// Converts decimal microseconds to the nearest nanosecond. Going through a double would put times
/// since 1970 off by hundreds of nanoseconds.
#[inline]
pub fn nanos_from_micros(text: &[u8]) -> Option<i64> {
    // Nearly all times have exactly three decimals, or none.
    let (whole, fraction) = match text {
        [whole @ .., b'.', a, b, c] => (whole, [*a, *b, *c]),
        whole => (whole, *b"000"),
    };
    match (unsigned(whole), unsigned(&fraction)) {
        (Some(micros), Some(nanos)) => {
            micros.checked_mul(1000)?.checked_add(nanos)?.try_into().ok()
        }
        _ => nanos_from_any_spelling(text),
    }
}

fn nanos_from_any_spelling(text: &[u8]) -> Option<i64> {
    let (is_negative, text) = text.strip_prefix(b"-").map_or((false, text), |rest| (true, rest));
    let (digits, exponent) = match text.iter().position(|byte| byte | 0x20 == b'e') {
        Some(e) => (&text[..e], str::from_utf8(&text[e + 1..]).ok()?.parse::<i8>().ok()?),
        None => (text, 0),
    };
    let point = digits.iter().position(|&byte| byte == b'.').unwrap_or(digits.len());
    let whole = &digits[..point];
    let fraction = digits.get(point + 1..).unwrap_or_default();
    if whole.is_empty() || !whole.iter().chain(fraction).all(u8::is_ascii_digit) {
        return None;
    }
    let mut digits =
        whole.iter().chain(fraction).map(|byte| i64::from(byte - b'0')).chain(std::iter::repeat(0));
    let Ok(places) = usize::try_from(whole.len() as isize + 3 + isize::from(exponent)) else {
        return Some(0);
    };
    let nanos = digits
        .by_ref()
        .take(places)
        .try_fold(0_i64, |value, digit| value.checked_mul(10)?.checked_add(digit))?;
    let nanos = nanos.checked_add((digits.next() >= Some(5)).into())?;
    Some(if is_negative { -nanos } else { nanos })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn times_are_read_in_every_spelling() {
        for (text, nanos) in [
            ("1712867402348289.123", Some(1_712_867_402_348_289_123)),
            ("1.712867402348289123e+15", Some(1_712_867_402_348_289_123)),
            ("0.0005", Some(1)),
            ("5e-9", Some(0)),
            ("-2", Some(-2000)),
            ("1.5e1", Some(15_000)),
            ("9223372036854775.808", None),
            ("1e30", None),
            ("NaN", None),
        ] {
            assert_eq!(nanos_from_micros(text.as_bytes()), nanos, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(1024))]
        #[test]
        fn times_are_exact(nanos in 0..i64::MAX) {
            let text = format!("{}.{:03}", nanos / 1000, nanos % 1000);
            prop_assert_eq!(nanos_from_micros(text.as_bytes()), Some(nanos));
            prop_assert_eq!(nanos_from_any_spelling(text.as_bytes()), Some(nanos));
        }
    }
}
