//! Registers, memory and files that lie. No answer can be right, but there must be one.

use std::collections::BTreeSet;
use std::sync::Arc;

use framecheck::unwinder::{Answer, End};
use framecheck_recording::{Memory, Process, Segment};
use object::{Object, ObjectSection, SectionKind};

use crate::site::Site;

fn differs(answer: &Answer, other: &Answer) -> bool {
    (&answer.frames, &answer.end, &answer.logical) != (&other.frames, &other.end, &other.logical)
}

/// The pc, each stack and frame pointer, and the link register: at the ends of the address space
/// and of each segment, and a byte out.
pub fn survives_wild_registers(sites: &mut dyn Iterator<Item = Site<'_>>) {
    /// Dart's stack pointer on aarch64. arm has no such register.
    const X15: usize = 15;
    let (mut unmapped, mut astray) = (0, 0);
    for mut site in sites {
        let (arch, image) = (site.scene.arch(), &site.run.image);
        let highest = u64::MAX >> (64 - 8 * arch.word());
        let segments = [&image.text, &image.data, &image.heap, &image.code].map(Segment::range);
        let ends = segments.into_iter().chain([image.stack.clone()]).flat_map(|it| [it.start, it.end]);
        let near = ends.chain([0, highest / 2, site.scene.registers.pc]);
        let values = BTreeSet::from_iter(
            near.flat_map(|at| [-8, -1, 0, 1].map(|offset| at.wrapping_add_signed(offset) & highest)),
        );
        let registers = [arch.sp(), arch.fp(), X15].into_iter().chain(arch.link()).map(Some).chain([None]);
        let faults = registers.flat_map(|register| values.iter().map(move |value| (register, *value)));
        for (register, value) in site.some(48, faults) {
            let (mut view, fault) = (site.scene.view(), format!("register {register:?} at {value:#x}"));
            *register.map_or(&mut view.registers.pc, |number| &mut view.registers.general[number]) = value;
            let answer = site.walk(&view, &fault);
            if register.is_none() && site.scene.read(value, &mut [0]).is_none() {
                let has_stopped = answer.frames.len() <= 1 && matches!(answer.end, End::Stopped(_));
                assert!(has_stopped, "{site}, {fault}: frames were made up: {answer:x?}");
                unmapped += 1;
            }
            astray += usize::from(register.is_some() && !site.is_exact(&answer));
            site.expect_recovery(&fault);
        }
    }
    assert!(unmapped > 0 && astray > 0, "{unmapped} pcs were unmapped, and {astray} walks went astray");
}

/// Each pointer that a walk reads leads back to where one of the latest before it did, or to
/// itself. That closes chains of frames, of skiplist nodes, of shadow frames and of scopes.
pub fn survives_cycles(sites: &mut dyn Iterator<Item = Site<'_>>) {
    let mut noticed = 0;
    for mut site in sites {
        let (scene, arch) = (site.scene, site.scene.arch());
        let (mut followed, mut links) = (vec![scene.registers.general[arch.fp()]], BTreeSet::new());
        let reads =
            site.survey().reads.take().into_iter().filter(|read| read.start % arch.word() as u64 == 0);
        for address in reads.flat_map(|read| read.step_by(arch.word())) {
            let Some(target) = scene.word(arch, address).filter(|it| scene.word(arch, *it).is_some()) else {
                continue;
            };
            let earlier = followed.iter().rev().take(6).chain([&address]);
            links.extend(earlier.filter(|earlier| **earlier != target).map(|earlier| (address, *earlier)));
            followed.retain(|earlier| *earlier != target);
            followed.push(target);
        }
        for (address, target) in site.some(96, links) {
            let (mut view, fault) = (scene.view(), format!("{address:#x} pointing to {target:#x}"));
            view.patch(address, arch.word(), target);
            let answer = site.walk_cold(&view, &fault);
            assert!(view.hits.get() > 0, "{site}, {fault}: it was not read");
            noticed += usize::from(view.hits.get() > 1 && differs(&answer, &site.whole));
        }
        // A frame record that is its own caller, under each true return address.
        let (mut view, record) = (scene.view(), scene.frames[0].sp);
        view.registers.general[arch.fp()] = record;
        for caller in site.some(4, &scene.frames[1..]) {
            let words = [record, caller.pc].map(u64::to_le_bytes).map(|word| word[..arch.word()].to_vec());
            let count = (site.run.image.stack.end - record) as usize / arch.word() / 2;
            view.patches = vec![Segment { address: record, bytes: words.concat().repeat(count) }];
            site.walk(&view, format_args!("every frame record returning to {:#x}", caller.pc));
        }
    }
    assert!(noticed > 0, "no walk came round to a changed link again");
}

/// Each field that a walk reads, be it of metadata, code or the stack.
pub fn survives_corrupt_words(sites: &mut dyn Iterator<Item = Site<'_>>) {
    const JUNK: [fn(u32) -> u32; 6] =
        [|_| 0, |_| u32::MAX, |_| u32::MAX / 2, |it| it ^ 1 << 31, |it| it ^ 1, |it| it.wrapping_add(8)];
    let mut noticed = 0;
    for mut site in sites {
        let words = site.survey().words_read(4);
        for (address, junk) in site.some(96, words.into_iter().flat_map(|at| JUNK.map(|junk| (at, junk)))) {
            let (mut view, mut old) = (site.scene.view(), [0; 4]);
            site.scene.read(address, &mut old).unwrap();
            let value = junk(u32::from_le_bytes(old));
            view.patch(address, old.len(), value.into());
            let fault = format!("{address:#x} holding {value:#x}");
            let answer = site.walk_cold(&view, &fault);
            assert!(view.hits.get() > 0, "{site}, {fault}: it was not read");
            noticed += usize::from(differs(&answer, &site.whole));
        }
    }
    assert!(noticed > 0);
}

/// Each word that attaching and the first walk read, at the deepest stop of a run.
pub fn survives_corrupt_tables(sites: &mut dyn Iterator<Item = Site<'_>>) {
    let mut noticed = 0;
    for mut site in sites.filter(Site::is_deepest) {
        let (size, first) = (site.scene.arch().word(), site.scene.view());
        site.start_afresh(&first, "with no damage");
        let faults =
            first.words_read(size).into_iter().flat_map(|at| [0, u64::MAX, at].map(|junk| (at, junk)));
        for (address, junk) in site.some(64, faults) {
            let (mut view, fault) =
                (site.scene.view(), format!("{address:#x} holding {junk:#x} from the start"));
            view.patch(address, size, junk);
            let answer = site.start_afresh(&view, &fault);
            assert!(view.hits.get() > 0, "{site}, {fault}: it was not read");
            noticed += usize::from(answer.is_none_or(|answer| differs(&answer, &site.whole)));
        }
    }
    assert!(noticed > 0);
}

/// The offsets in an ELF file of its headers, and of each section that is not code or variables.
fn metadata_in(file: &[u8]) -> BTreeSet<usize> {
    const HEADERS: usize = 256;
    let parsed = object::File::parse(file).unwrap();
    let (mut offsets, mut end) = (BTreeSet::from_iter(0..HEADERS), 0);
    for section in parsed.sections() {
        let Some((start, size)) = section.file_range() else { continue };
        end = end.max((start + size) as usize);
        if ![SectionKind::Text, SectionKind::Data].contains(&section.kind()) {
            offsets.extend(start as usize..(start + size) as usize);
        }
    }
    // The section headers come last.
    offsets.extend(end..file.len());
    offsets
}

/// Each byte of the file's metadata, and each field of four or eight, at the deepest stop of a run.
pub fn survives_corrupt_files(sites: &mut dyn Iterator<Item = Site<'_>>) {
    const JUNK: [&[u8]; 5] = [&[0], &[0x7f], &[0x80], &[0xff; 4], &[0xff; 8]];
    let (mut refused, mut noticed) = (0, 0);
    for mut site in sites.filter(Site::is_deepest) {
        let file = &site.scene.process.modules[0].file;
        let faults = metadata_in(file).into_iter().flat_map(|offset| JUNK.map(|junk| (offset, junk)));
        let is_field = |(offset, junk): &(usize, &[u8])| offset % junk.len().min(4) == 0;
        for (offset, junk) in site.some(256, faults.filter(is_field)) {
            let (mut bytes, mut process) = (file.to_vec(), Process::clone(&site.scene.process));
            bytes[offset..].iter_mut().zip(junk).for_each(|(byte, junk)| *byte = *junk);
            process.modules[0].file = bytes.into();
            let (mut view, fault) = (site.scene.view(), format!("{junk:x?} at {offset:#x} in the file"));
            view.process = Arc::new(process);
            match site.start_afresh(&view, fault) {
                Some(answer) => noticed += usize::from(differs(&answer, &site.whole)),
                None => refused += 1,
            }
        }
    }
    assert!(
        refused > 0 && refused + noticed > 1,
        "{refused} files were refused, and {noticed} changed a walk"
    );
}
