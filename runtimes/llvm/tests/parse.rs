//! The parser on a section that is laid out field by field, whole and damaged.

use framecheck_core::{Address, Arch, Pc, Region, Registers};
use framecheck_llvm::{CallSites, Fault, Kind, Kinds, LiveOut, ParseError, Place, Printout, parse};

fn location(kind: u8, size: u8, register: u8, value: i32) -> Vec<u8> {
    [[kind, 0, size, 0], [register, 0, 0, 0], value.to_le_bytes()].concat()
}

/// One function at 0x7000, with record 9 at offset 0x20.
fn section() -> Vec<u8> {
    let header = [3, 1, 1, 1].map(u32::to_le_bytes).concat();
    let function_constant_and_id = [0x7000, 24, 1, 1 << 40, 9].map(u64::to_le_bytes).concat();
    let locations = [
        location(1, 1, 0, 8),
        location(2, 8, 7, 8),
        location(3, 4, 7, 4),
        location(4, 8, 0, -5),
        location(5, 8, 0, 0),
    ];
    let padding_and_live_out = vec![0, 0, 0, 0, 0, 0, 1, 0, 17, 0, 0, 16];
    [
        header,
        function_constant_and_id,
        vec![0x20, 0, 0, 0, 0, 0, 5, 0],
        locations.concat(),
        padding_and_live_out,
    ]
    .concat()
}

#[test]
fn every_kind_of_location_is_read_from_a_relocated_map() {
    let mut maps = parse(&section()).unwrap();
    maps[0].relocate(Address(0x6000), Address(0x100));
    let sites = CallSites::new(Arch::X86_64, maps, &[(9, Kind::Stackmap)].into_iter().collect());
    let record = sites.at(Pc::interrupted(Address(0x1120))).next().unwrap().record;
    let registers: Registers = [0xaabbcc, 0, 0, 0, 0, 0, 0, 0x500].into_iter().collect();
    let memory = Region { start: Address(0x500), bytes: &[1, 2, 3, 4, 5, 6, 7, 8, 9] };
    let values: Vec<_> =
        record.locations.iter().map(|location| location.read(&memory, &registers).unwrap()).collect();
    assert_eq!(values, [0xbb, 0x508, 0x0807_0605, (-5_i64).cast_unsigned(), 1 << 40]);
    assert_eq!(record.live_outs, [LiveOut { register: 17, size: 16 }]);
}

#[test]
fn concatenated_maps_keep_their_own_constants_and_the_first_listing_of_a_function() {
    let mut second = section();
    second[40] = 7;
    let maps = parse(&[section(), second].concat()).unwrap();
    assert_eq!(maps[1].functions[0].records[0].locations[4].place, Place::ConstantIndex(0, (1 << 40) + 7));
    let sites = CallSites::new(Arch::X86_64, maps, &Kinds::default());
    let found: Vec<_> = sites.at(Pc::returned(Address(0x7020))).collect();
    assert_eq!((found.len(), found[0].record.locations[4].constant()), (1, Some(1 << 40)));
    assert_eq!(found[0].operands(), None, "it has not the shape of a statepoint");
}

#[test]
fn a_section_cut_anywhere_is_truncated() {
    let section = section();
    for length in 0..section.len() {
        let error = parse(&section[..length]).unwrap_err();
        assert!(matches!(error.fault, Fault::Truncated(_)) && error.offset <= length, "{length}: {error}");
    }
}

#[test]
fn each_malformed_field_is_named() {
    let faults = [
        (0, 2, 0, Fault::Version(2)),
        (2, 1, 1, Fault::Reserved("a header")),
        (32, 2, 12, Fault::RecordCount(1, 2)),
        (64, 0, 64, Fault::LocationKind(0)),
        (120, 1, 120, Fault::ConstantIndex(1, 1)),
        (125, 1, 124, Fault::Reserved("a record's padding")),
    ];
    for (byte, value, offset, fault) in faults {
        let mut section = section();
        section[byte] = value;
        assert_eq!(parse(&section), Err(ParseError { offset, fault }));
    }
}

#[test]
fn any_changed_byte_is_refused_or_shows_in_the_printout() {
    let print = |section: &[u8]| {
        parse(section).map(|maps| Printout::of_section(&maps, &Kinds::default()).to_string())
    };
    // The register fields of the two constants mean nothing.
    for byte in (0..section().len()).filter(|byte| ![104, 105, 116, 117].contains(byte)) {
        for flip in [1, 0x80, 0xff] {
            let mut changed = section();
            changed[byte] ^= flip;
            assert_ne!(print(&changed), print(&section()), "byte {byte}");
        }
    }
}
