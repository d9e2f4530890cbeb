//! The trace parser: any text gives a record or an error, and a record survives being written out.

use ulms_core::trace::{NAME_CHARS, Record, check_header};

/// Panics if parsing does, or if formatting loses something.
pub fn check(input: &[u8]) {
    let (mut addresses, mut addresses_again) = (Vec::new(), Vec::new());
    for line in String::from_utf8_lossy(input).lines() {
        if let Err(error) = check_header(line) {
            assert!(!error.to_string().contains('\n'));
        }
        match Record::parse(line, &mut addresses) {
            Ok(None) => assert!(line.trim().is_empty()),
            Ok(Some(record)) => {
                let written = record.to_string();
                assert!(!written.contains(['\n', '\r']));
                let again = Record::parse(&written, &mut addresses_again)
                    .unwrap()
                    .unwrap();
                let is_altered_name = matches!(record, Record::Name { text, .. }
                    if text.chars().count() > NAME_CHARS || text.contains(char::is_control));
                assert!(
                    again == record || is_altered_name,
                    "{record:?} became {again:?}"
                );
            }
            Err(error) => assert!(error.to_string().len() < 600),
        }
    }
}
