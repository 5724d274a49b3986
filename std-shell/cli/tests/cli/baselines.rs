//! The policy models against what the real allocators did.

use couloir_cli::baseline::{Device, Model, OutOfMemory, Policy, run};
use couloir_cli::layout::{Kind, Layout};
use couloir_cli::trace::Event;

use crate::support::{MIB, efficiency, mean, public, recorded, single_stream, snug_limit};

/// Returns the block's address and the bytes held.
fn alloc(model: &mut Model, slot: u32, bytes: u64) -> (u64, u64) {
    model.apply(Event::alloc(slot, bytes, 0)).unwrap();
    (model.address(slot).unwrap(), model.held_bytes())
}

fn free(model: &mut Model, slot: u32) {
    model.apply(Event::Free { slot }).unwrap();
}

fn limited(limit: u64) -> Device {
    Device { limit: Some(limit), ..Device::default() }
}

#[test]
#[ignore = "needs recordings from real devices, in the folder that COULOIR_PUBLIC_TRACES names"]
fn the_torch_model_reserves_what_real_devices_reserved() {
    for (name, npu_padding, bytes, segments) in [
        ("cuda_opt_federated.csv.gz", false, 1_897_922_560, 61),
        ("npu_resnet_train.csv.gz", true, 551_550_976, 52),
    ] {
        let outcome = run(Policy::Torch, Device { limit: None, npu_padding }, &public(name), 1).unwrap();
        assert_eq!((outcome.peak_held_bytes, outcome.driver_calls), (Some(bytes), segments), "{name}");
    }
}

/// Where each run of live bytes starts among the held bytes, and its length.
fn live_runs(layout: &Layout) -> Vec<(u64, u64)> {
    let placed = layout.runs().iter().scan(0, |end, &(kind, bytes)| {
        *end += bytes;
        Some((kind, *end - bytes, bytes))
    });
    placed.filter(|run| run.0 == Kind::Live).map(|(_, start, bytes)| (start, bytes)).collect()
}

#[test]
#[ignore = "needs recordings from real devices, in the folder that COULOIR_PUBLIC_TRACES names"]
fn the_expandable_model_grows_and_places_as_a_real_npu_did() {
    let trace = public("originals/npu_expandable.pkl");
    let real = trace.recorded.as_ref().unwrap();
    assert_eq!((trace.summary.peak_live_bytes, real.peak_reserved_bytes), (597_327_488, 643_825_664));
    let mut model =
        Model::new(Policy::TorchExpandable, Device { limit: None, npu_padding: real.npu_padding });
    for (index, event) in (0..).zip(trace.events()) {
        model.apply(event.unwrap()).unwrap();
        // The recording does not say when the pages under its inherited blocks were mapped.
        if index >= real.inherited_blocks as u64 {
            let reserved = real.reserved.iter().rfind(|&&(from, _)| from <= index).unwrap().1;
            assert_eq!(model.held_bytes(), reserved, "event {index}");
        }
        if index == trace.summary.peak_event {
            assert_eq!(live_runs(&model.layout()), live_runs(real.layout.as_ref().unwrap()));
        }
    }
    assert_eq!(model.outcome().peak_held_bytes, Some(real.peak_reserved_bytes));
}

#[test]
fn on_an_npu_large_expandable_blocks_move_up_to_16_kib() {
    let model = &mut Model::new(Policy::TorchExpandable, Device { limit: None, npu_padding: true });
    assert_eq!(alloc(model, 0, 2 * MIB).0, 0);
    assert_eq!(alloc(model, 1, 2 * MIB).0, 2 * MIB + 16_384);
    assert_eq!(alloc(model, 2, MIB).0, 4 * MIB + 16_896, "a smaller block stays");
    let rest = 15 * MIB - 17_408;
    assert_eq!(alloc(model, 3, rest - 32), (5 * MIB + 17_408, 20 * MIB), "so does one with no room to move");

    let model = &mut Model::new(Policy::TorchExpandable, Device::default());
    alloc(model, 0, 2 * MIB + 1);
    assert_eq!(alloc(model, 1, 2 * MIB).0, 2 * MIB + 512);
}

#[test]
fn the_ge_model_places_blocks_as_ge_does() {
    let model = &mut Model::new(Policy::Ge, Device::default());
    assert_eq!(alloc(model, 0, 1000), (0, 524_288));
    assert_eq!(alloc(model, 1, 300_000), (1024, 524_288));
    assert_eq!(alloc(model, 2, 1), (524_288, 1_048_576));
    free(model, 0);
    assert_eq!(alloc(model, 3, 600), (0, 1_048_576));
    assert_eq!(alloc(model, 4, MIB), (1_048_576, 9_437_696));
    free(model, 1);
    free(model, 3);
    model.release_cache();
    assert_eq!(model.held_bytes(), 8_913_408);
    assert_eq!(alloc(model, 5, 1024 * MIB + 1), (9_437_696, 2_156_397_056));
}

#[test]
fn ge_expandable_packs_multiples_of_64_kib_into_pages_of_8_mib() {
    const GRANULE: u64 = 64 << 10;
    let model = &mut Model::new(Policy::GeExpandable, Device::default());
    for slot in 0..4 {
        assert_eq!(alloc(model, slot, 1), (u64::from(slot) * GRANULE, 8 * MIB));
    }
    assert_eq!(alloc(model, 4, 16 * MIB), (4 * GRANULE, 24 * MIB));
    free(model, 0);
    free(model, 2);
    assert_eq!(alloc(model, 2, 1).0, 2 * GRANULE, "of two equal holes, the latest");
    free(model, 4);
    assert_eq!(model.layout().totals(), [3, 3 * GRANULE - 3, 8 * MIB - 3 * GRANULE, 0, 16 * MIB, 0]);
    model.release_cache();
    // A reservation, three pages taken and two given back.
    assert_eq!((model.held_bytes(), model.outcome().driver_calls), (8 * MIB, 6));
}

#[test]
fn ge_expandable_stitches_idle_pages_and_keeps_the_view() {
    let model = &mut Model::new(Policy::GeExpandable, Device::default());
    let calls = |model: &Model| model.outcome().driver_calls;
    alloc(model, 0, 16 * MIB);
    alloc(model, 1, 8 * MIB);
    free(model, 0);
    assert_eq!(calls(model), 4);

    // Two idle pages and a new one, mapped under a new reservation.
    let (view, held) = alloc(model, 0, 17 * MIB);
    assert_eq!((held, calls(model)), (32 * MIB, 4 + 1 + 1 + 3));
    assert_eq!(model.layout().totals(), [25 * MIB, 7 * MIB, 0, 0, 0, 0]);
    assert_eq!(alloc(model, 2, 8 * MIB), (32 * MIB, 40 * MIB), "the hole's pages are lent");
    free(model, 0);
    assert_eq!((alloc(model, 0, 24 * MIB), calls(model)), ((view, 40 * MIB), 10));

    // With one of its pages in use at home, the kept view cannot serve.
    free(model, 0);
    assert_eq!(alloc(model, 3, 8 * MIB), (24 * MIB, 40 * MIB));
    let (second_view, held) = alloc(model, 0, 24 * MIB);
    assert_ne!(second_view, view);
    assert_eq!((held, calls(model)), (48 * MIB, 10 + 1 + 1 + 3));
    model.release_cache();
    assert_eq!((model.held_bytes(), calls(model)), (48 * MIB, 15 + 3 + 1));
}

/// The pages held and the retries when `pages` are held, one of them idle, and a request needs two.
fn ge_expandable_grown_from(pages: u64, device: Device) -> (u64, u64) {
    let model = &mut Model::new(Policy::GeExpandable, device);
    alloc(model, 0, 8 * MIB);
    alloc(model, 1, (pages - 1) * 8 * MIB);
    free(model, 0);
    (alloc(model, 0, 16 * MIB).1 / (8 * MIB), model.outcome().retries)
}

#[test]
fn ge_expandable_grows_in_place_while_it_stays_at_99_percent() {
    // 198 is 99% of 200, and 197 is less than 99% of 199.
    assert_eq!(ge_expandable_grown_from(198, Device::default()), (200, 0));
    assert_eq!(ge_expandable_grown_from(197, Device::default()), (198, 0));
    assert_eq!(ge_expandable_grown_from(198, limited(199 * 8 * MIB)), (199, 1));
}

#[test]
fn ge_expandable_lends_no_page_to_another_stream() {
    let model = &mut Model::new(Policy::GeExpandable, Device::default());
    alloc(model, 0, 16 * MIB);
    free(model, 0);
    model.apply(Event::alloc(0, 16 * MIB, 1)).unwrap();
    assert_eq!(model.layout().totals(), [16 * MIB, 0, 0, 0, 16 * MIB, 0]);
}

#[test]
fn a_model_accounts_for_every_held_byte_and_gives_all_back() {
    let mut random = fastrand::Rng::with_seed(1);
    for (policy, limit) in
        Policy::ALL.into_iter().flat_map(|policy| [(policy, None), (policy, Some(400 * MIB))])
    {
        let (mut model, mut sizes) = (Model::new(policy, Device { limit, npu_padding: true }), [0; 64]);
        for _ in 0..5000 {
            let (slot, stream, most) = (random.u32(..64), random.u32(..2), 1 << random.u32(16..27));
            let (size, bytes) = (&mut sizes[slot as usize], random.u64(1..most));
            let (event, after) = match (*size, random.u8(..20)) {
                (0, _) => (Event::alloc(slot, bytes, stream), bytes),
                (_, 0) => (Event::Step, *size),
                (_, 1..4) => (Event::Use { slot, stream }, *size),
                _ => (Event::Free { slot }, 0),
            };
            *size = model.apply(event).map_or(0, |()| after);
            let totals = model.layout().totals();
            assert_eq!(
                (totals[0], totals.iter().sum()),
                (sizes.iter().sum(), model.held_bytes()),
                "{policy:?}"
            );
        }
        model.end_pass();
        model.release_cache();
        assert_eq!(model.held_bytes(), 0, "{policy:?}");
    }
}

#[test]
fn the_npu_pad_moves_requests_over_the_edges() {
    let held = |bytes, npu_padding| {
        alloc(&mut Model::new(Policy::Torch, Device { limit: None, npu_padding }), 0, bytes).1
    };
    assert_eq!([held(MIB, false), held(MIB, true)], [2 * MIB, 20 * MIB]);
    assert_eq!([held(10 * MIB, false), held(10 * MIB, true)], [10 * MIB, 12 * MIB]);
}

#[test]
fn a_block_used_on_another_stream_waits_for_a_step() {
    for policy in Policy::ALL {
        let model = &mut Model::new(policy, Device::default());
        let (first, _) = alloc(model, 0, 100 * MIB);
        model.apply(Event::Use { slot: 0, stream: 1 }).unwrap();
        free(model, 0);
        assert_ne!(alloc(model, 0, 100 * MIB).0, first, "{policy:?}");
        model.apply(Event::Step).unwrap();
        assert_eq!(alloc(model, 1, 100 * MIB).0, first, "{policy:?}");
    }
}

#[test]
fn a_full_device_makes_a_model_wait_release_and_retry() {
    for policy in Policy::ALL {
        let model = &mut Model::new(policy, limited(130 * MIB));
        alloc(model, 0, 100 * MIB);
        model.apply(Event::Use { slot: 0, stream: 1 }).unwrap();
        free(model, 0);
        assert_eq!(model.apply(Event::alloc(0, 100 * MIB, 2)), Ok(()));
        assert_eq!(model.outcome().retries, 1);
        assert_eq!(model.apply(Event::alloc(1, 100 * MIB, 2)), Err(OutOfMemory));
    }
}

#[test]
fn expandable_segments_unmap_only_whole_pages() {
    let model = &mut Model::new(Policy::TorchExpandable, Device::default());
    assert_eq!(alloc(model, 0, 10 * MIB), (0, 20 * MIB));
    assert_eq!(alloc(model, 1, 60 * MIB), (10 * MIB, 80 * MIB));
    assert_eq!(alloc(model, 2, 10 * MIB), (70 * MIB, 80 * MIB));
    free(model, 1);
    assert_eq!(model.layout().totals(), [20 * MIB, 0, 20 * MIB, 0, 40 * MIB, 0]);
    model.release_cache();
    assert_eq!(model.held_bytes(), 40 * MIB);
    assert_eq!(alloc(model, 1, 25 * MIB), (10 * MIB, 60 * MIB));
}

#[test]
fn a_call_is_one_page_one_segment_or_one_reservation() {
    // 90 MiB is one segment, or a reservation and five pages of 20 MiB.
    for (policy, calls) in [(Policy::Torch, 1), (Policy::Ge, 1), (Policy::TorchExpandable, 6)] {
        let model = &mut Model::new(policy, Device::default());
        alloc(model, 0, 90 * MIB);
        assert_eq!(model.outcome().driver_calls, calls, "{policy:?}");
        free(model, 0);
        model.release_cache();
        assert_eq!(model.outcome().driver_calls, 2 * calls, "{policy:?}");
    }
}

#[test]
fn the_models_keep_their_published_efficiency() {
    let means = Policy::ALL.map(|policy| {
        let held = |trace| run(policy, Device::default(), trace, 1).unwrap().peak_held_bytes.unwrap();
        format!("{:.1}", mean(single_stream().map(|trace| efficiency(trace, held(trace)))))
    });
    assert_eq!(means, ["67.6", "90.3", "59.9", "98.5"]);
}

#[test]
fn few_traces_complete_under_torch_on_a_snug_device() {
    let completes =
        |policy, trace| run(policy, limited(snug_limit(trace)), trace, 1).unwrap().peak_held_bytes.is_some();
    assert_eq!(recorded().iter().filter(|trace| completes(Policy::Torch, trace)).count(), 1);
    assert_eq!(single_stream().filter(|trace| completes(Policy::TorchExpandable, trace)).count(), 5);
}
