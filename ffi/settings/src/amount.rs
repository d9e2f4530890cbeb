//! Amounts of memory, as people type and read them.

use std::fmt;
use std::str::FromStr;

/// Each unit is 1024 times the one before it.
const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// A number with no unit is taken as bytes from here up. A smaller one could mean MiB or GiB.
const SMALLEST_BARE_NUMBER: f64 = (1 << 20) as f64;

/// A size such as `8GiB`, or a share such as `50%`. Never zero.
///
/// `G`, `GB`, `Gi` and `GiB` all mean 2^30 bytes, in any letter case, as they do on a GPU's box.
///
/// ```
/// use ulms_settings::Amount;
///
/// assert_eq!("0.5 gb".parse(), Ok(Amount::Bytes(512 << 20)));
/// assert_eq!("25%".parse::<Amount>().unwrap().of(4096), 1024);
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    /// An exact size.
    Bytes(u64),
    /// A share of some total, above 0 and at most 100.
    Percent(f64),
}

impl Amount {
    /// The amount in bytes, where 100% is `total`.
    pub fn of(self, total: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (total as f64 * percent / 100.0) as u64,
        }
    }
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.contains(',') {
            return Err(
                "a comma could be a decimal mark or a separator: write 1.5GiB or 1500MiB".into(),
            );
        }
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || "+-.".contains(c));
        let digits = &text[..text.len() - unit.len()];
        let number: f64 = digits
            .parse()
            .map_err(|_| "expected a size such as 8GiB, or a share such as 50%")?;
        if number <= 0.0 {
            return Err("it must be more than zero".into());
        }
        let bytes = match unit.trim_start() {
            "%" if number > 100.0 => return Err("a share is at most 100%".into()),
            "%" => return Ok(Self::Percent(number)),
            "" if number < SMALLEST_BARE_NUMBER => {
                return Err(format!(
                    "it has no unit: write {digits}GiB, {digits}MiB or a share such as 50%"
                ));
            }
            "" => number,
            unit => number * bytes_in(unit)? as f64,
        };
        match bytes {
            ..1.0 => Err("it is less than one byte".into()),
            _ if bytes >= u64::MAX as f64 => Err("it is too large".into()),
            _ => Ok(Self::Bytes(bytes as u64)),
        }
    }
}

fn bytes_in(unit: &str) -> Result<u64, String> {
    let power = match unit.to_ascii_lowercase().as_str() {
        "b" | "byte" | "bytes" => 0,
        "k" | "kb" | "ki" | "kib" => 1,
        "m" | "mb" | "mi" | "mib" => 2,
        "g" | "gb" | "gi" | "gib" => 3,
        "t" | "tb" | "ti" | "tib" => 4,
        _ => {
            return Err(format!(
                "{unit:?} is not a unit: use {} or %",
                UNITS.join(", ")
            ));
        }
    };
    Ok(1 << (10 * power))
}

/// Writes a form that parses back to the same amount.
impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bytes(bytes) => {
                let power = (bytes.trailing_zeros() as usize / 10).min(UNITS.len() - 1);
                write!(f, "{}{}", bytes >> (10 * power), UNITS[power])
            }
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

/// Shows a number of bytes rounded for reading.
///
/// ```
/// assert_eq!(ulms_settings::Size(1536 << 20).to_string(), "1.5 GiB");
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let number = self.0 as f64 / (1u64 << (10 * power)) as f64;
        let decimals = usize::from(power > 0 && number < 100.0);
        f.pad(&format!("{number:.decimals$} {}", UNITS[power]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_size_agree() {
        for text in [
            "8GiB",
            "8G",
            "8 gb",
            "8gi",
            " 8.0 GIB\r",
            "8\u{a0}GB",
            "8192m",
            "8589934592",
        ] {
            assert_eq!(text.parse(), Ok(Amount::Bytes(8 << 30)), "{text:?}");
        }
        assert_eq!(".5g".parse(), Ok(Amount::Bytes(1 << 29)));
        assert_eq!("12.5 %".parse(), Ok(Amount::Percent(12.5)));
    }

    #[test]
    fn a_refusal_names_its_cause() {
        for (text, cause) in [
            ("8", "no unit"),
            ("0.5", "no unit"),
            ("1,5G", "comma"),
            ("0G", "more than zero"),
            ("-1G", "more than zero"),
            ("101%", "at most 100%"),
            ("8 gigs", "\"gigs\" is not a unit"),
            ("1 5G", "not a unit"),
            ("lots", "expected a size"),
            ("nan", "expected a size"),
            ("0.1B", "less than one byte"),
            ("99999999999T", "too large"),
        ] {
            let error = text.parse::<Amount>().unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn an_amount_survives_being_written() {
        for amount in [
            Amount::Bytes(7),
            Amount::Bytes(3 << 29),
            Amount::Bytes(1 << 60),
            Amount::Percent(0.1),
        ] {
            assert_eq!(amount.to_string().parse(), Ok(amount));
        }
    }

    #[test]
    fn sizes_are_rounded_for_reading() {
        let shown = [0, 1023, 1024, 512 << 20, u64::MAX].map(|bytes| Size(bytes).to_string());
        assert_eq!(
            shown,
            ["0 B", "1023 B", "1.0 KiB", "512 MiB", "16777216 TiB"]
        );
    }
}
