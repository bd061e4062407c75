//! Memory that cannot be read, but never lies. The core is exact, or says that it has stopped.

use framecheck::unwinder::Unwinder;
use framecheck_recording::Memory;

use crate::site::Site;

/// A scene has nothing around its segments, not even the rest of a page. Here the dead stack goes too.
/// Then the stack is cut off at each frame in turn, as a profiler's copy of it may be.
pub fn needs_only_code_metadata_and_live_stack(sites: &mut dyn Iterator<Item = Site<'_>>) {
    let (mut guarded, mut cut) = (0, 0);
    for mut site in sites {
        let (mut view, image) = (site.scene.view(), &site.run.image);
        view.holes.push(site.scene.dead.clone());
        let guards =
            [image.text.address - 1, image.text.range().end, site.scene.dead.end - 1, image.stack.end];
        assert!(guards.iter().all(|guard| view.read(*guard, &mut [0]).is_none()), "{site} lacks a guard");
        guarded += view.hits.get();
        let answer = site.walk_cold(&view, "between guard pages");
        assert!(site.is_exact(&answer), "{site}, between guard pages: {answer:x?}");
        for frame in site.some(8, &site.scene.frames) {
            view.holes.truncate(1);
            view.holes.push(frame.sp..image.stack.end);
            let fault = format!("with no stack from {:#x}", frame.sp);
            let answer = site.walk_cold(&view, &fault);
            cut += usize::from(site.expect_not_wrong(&answer, &fault));
            site.expect_recovery(&fault);
        }
    }
    assert!(guarded > 0 && cut > 0, "{guarded} sites had dead stack, and {cut} walks were cut short");
}

/// The Nth read fails, with rules still to find and with all of them cached.
pub fn a_failing_read_at_most_truncates(sites: &mut dyn Iterator<Item = Site<'_>>) {
    let mut truncated = 0;
    for mut site in sites {
        let (cold, warm) = (site.survey(), site.scene.view());
        site.walk(&warm, "with no damage");
        for (is_cold, reads) in [(true, cold.reads.take().len()), (false, warm.reads.take().len())] {
            for number in site.some(48, 0..reads) {
                let (mut view, fault) =
                    (site.scene.view(), format!("read {number} failing (cold: {is_cold})"));
                view.failing = Some(number);
                let answer = if is_cold { site.walk_cold(&view, &fault) } else { site.walk(&view, &fault) };
                let Some(read) = view.reads.take().into_iter().nth(number) else {
                    panic!("{site}, {fault}: there was no such read");
                };
                let fault = format!("{fault}, of {read:x?}");
                truncated += usize::from(site.expect_not_wrong(&answer, &fault));
                site.expect_recovery(&fault);
            }
        }
    }
    assert!(truncated > 0);
}

/// Each word that a walk reads stays unreadable throughout another.
pub fn an_unreadable_word_at_most_truncates(sites: &mut dyn Iterator<Item = Site<'_>>) {
    let mut truncated = 0;
    for mut site in sites {
        let words = site.survey().words_read(4);
        for address in site.some(48, words) {
            let (mut view, fault) = (site.scene.view(), format!("{address:#x} unreadable"));
            view.holes.push(address..address + 4);
            let answer = site.walk_cold(&view, &fault);
            assert!(view.hits.get() > 0, "{site}, {fault}: it was not read");
            truncated += usize::from(site.expect_not_wrong(&answer, &fault));
            site.expect_recovery(&fault);
        }
    }
    assert!(truncated > 0);
}

/// The Nth read of attaching and of the first walk fails. That is when adapters read their
/// runtime's tables and search for its data. Attaching may fail, and is then repeated.
pub fn a_failing_read_does_not_spoil_attaching(sites: &mut dyn Iterator<Item = Site<'_>>) {
    let mut hits = 0;
    for mut site in sites.step_by(4) {
        let first = site.scene.view();
        site.start_afresh(&first, "with no damage");
        for number in site.some(32, 0..first.reads.take().len()) {
            let (mut view, fault) = (site.scene.view(), format!("read {number} from the start failing"));
            view.failing = Some(number);
            if let Some(answer) = site.start_afresh(&view, &fault) {
                site.expect_not_wrong(&answer, &fault);
            }
            hits += view.hits.get();
            site.core.attach(&site.scene.view().stop()).unwrap();
            site.walk(&site.scene.view(), &fault);
            site.expect_recovery(&fault);
        }
    }
    assert!(hits > 0);
}
