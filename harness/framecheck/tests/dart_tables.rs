//! Dart's adapter on the tables that the dialects write, byte by byte.

mod support;

use framecheck::unwinder::Target;
use framecheck_core::{Address, Pc};
use framecheck_dart::{AttachError, ReversePcLookupCache, Snapshot, Table};
use framecheck_native::{Symbol, Symbols, arch_of};
use framecheck_recording::{Arch, Image};
use framecheck_synth::{DIALECTS, Dialect, Role};
use support::built_in;

fn cells() -> impl Iterator<Item = (&'static Dialect, Arch)> {
    let dialects = DIALECTS.iter().filter(|dialect| dialect.runtime == "dart");
    dialects.flat_map(|dialect| Arch::ALL.map(|arch| (dialect, arch)))
}

fn attach(image: &Image) -> Result<Snapshot, AttachError> {
    let (file, memory) = (&image.process.modules[0].file, Target(&image.data));
    let arch = arch_of(&object::File::parse(&**file)?)?;
    let caches = image.process.dart_caches.iter().map(|it| ReversePcLookupCache {
        address: Address(it.address),
        code_order_table: Address(it.code_order_table),
        instructions_offset: it.instructions_offset,
        header_size: it.header_size,
    });
    match caches.map(|cache| Table::from_cache(&memory, arch, &cache)).collect::<Result<Vec<_>, _>>()? {
        tables if tables.is_empty() => Ok(Snapshot::parse(file, 0)?.unwrap()),
        tables => Ok(Snapshot::new(arch, tables)),
    }
}

/// An image, its tables, and the symbols of its Dart code.
fn built(name: &str, dialect: &'static Dialect, arch: Arch) -> (Image, Snapshot, Vec<Symbol>) {
    let image = dialect.build(&built_in(name), arch).unwrap().image;
    let symbols = Symbols::read(&object::File::parse(&*image.process.modules[0].file).unwrap(), 0);
    let symbols = symbols.iter().filter(|it| it.name != "_start" && !it.name.starts_with("DRT_")).cloned();
    let (snapshot, symbols) = (attach(&image).unwrap(), symbols.collect());
    (image, snapshot, symbols)
}

fn owner(snapshot: &Snapshot, pc: Pc) -> Option<Address> {
    snapshot.entry_at(pc.inside()).map(|entry| entry.code.start)
}

/// Only an InstructionsTable may count padding to the function before.
#[test]
fn every_byte_has_its_own_function_and_a_gap_has_none() {
    for (dialect, arch) in cells() {
        let (image, snapshot, symbols) = built("boundaries/gaps", dialect, arch);
        assert_eq!(snapshot.tables().len(), 2);
        let (padding, mut gaps) = (if dialect.version == "2018" { 0 } else { 3 }, 0);
        for address in image.text.range() {
            let before = symbols.iter().rfind(|symbol| symbol.start.0 <= address);
            let found = owner(&snapshot, Pc::interrupted(Address(address)));
            match before.map(|symbol| (symbol.start, symbol.start.0 + symbol.size)) {
                Some((start, end)) if address < end => assert_eq!(found, Some(start)),
                Some((start, end)) if address < end + padding => assert!(found.is_none_or(|it| it == start)),
                _ => assert_eq!(found, None, "{dialect} {arch} {address:#x}"),
            }
            gaps += u32::from(
                found.is_none() && before.is_some() && address < symbols[symbols.len() - 1].start.0,
            );
        }
        assert!(gaps > 0);
    }
}

/// In 2018 a header lay between any two functions.
#[test]
fn one_address_is_a_return_address_in_one_function_and_the_first_byte_of_the_next() {
    for (dialect, arch) in cells() {
        let (image, snapshot, symbols) = built("boundaries/abutting", dialect, arch);
        let [.., thrower, next] = &symbols[..] else { panic!() };
        let end = Address(thrower.start.0 + thrower.size);
        assert!(image.decoys.contains(&end.0), "no call returns there");
        assert_eq!(owner(&snapshot, Pc::returned(end)), Some(thrower.start));
        assert_eq!(owner(&snapshot, Pc::interrupted(end)), (dialect.version != "2018").then_some(next.start));
        assert_eq!(owner(&snapshot, Pc::interrupted(next.start)), Some(next.start));
    }
}

#[test]
fn the_last_pc_is_only_a_return_address() {
    for (dialect, arch) in cells() {
        let (image, snapshot, symbols) = built("boundaries/last-return-address", dialect, arch);
        let last = symbols.last().unwrap();
        let end = Address(last.start.0 + last.size);
        assert!(image.decoys.contains(&end.0), "no call returns there");
        assert_eq!(owner(&snapshot, Pc::returned(end)), Some(last.start));
        assert_eq!(owner(&snapshot, Pc::interrupted(end)), None);
    }
}

#[test]
fn a_monomorphic_entry_has_the_real_length() {
    for (dialect, arch) in cells() {
        let notes = dialect.build(&built_in("stubs/dispatch"), arch).unwrap().witness.notes;
        let leaf = built("stubs/dispatch", dialect, arch).2.last().unwrap().start.0;
        let work = notes.iter().rfind(|note| note.role == Role::WorkStart);
        assert_eq!(work.unwrap().address - leaf, [22, 24, 16][arch as usize]);
    }
}

#[test]
fn damage_to_any_byte_is_an_error_or_harmless() {
    for (dialect, arch) in cells().filter(|(dialect, arch)| dialect.version != "2" && *arch != Arch::Aarch64)
    {
        let (mut image, ..) = built("inlining/nested", dialect, arch);
        let mut refused = 0;
        if dialect.version == "2018" {
            for offset in 0..image.data.bytes.len() {
                image.data.bytes[offset] ^= 0xff;
                refused += u32::from(attach(&image).is_err());
                image.data.bytes[offset] ^= 0xff;
            }
        }
        let mut file = image.process.modules[0].file.to_vec();
        // Most of the file is the padding ahead of its data.
        for offset in (0..0x200 + image.text.bytes.len()).chain(0x1_0000..file.len()) {
            file[offset] ^= 0xff;
            refused += u32::from(Snapshot::parse(&file, 0).is_err());
            file[offset] ^= 0xff;
        }
        assert!(refused > 100, "{dialect} {arch}: {refused}");
    }
}
