//! How the output index turns row changes into sink operations.

use super::harness::for_each_seed;
use crate::simulator::database::TableId::{Child, Parent, Readings};
use crate::simulator::routes::{Defect, RouteKind};
use crate::simulator::sink::{Document, DocumentAddress};
use crate::simulator::source::SourceKind;
use crate::simulator::transform::POISON_VALUE;

#[test]
fn a_restart_writes_nothing() {
    for_each_seed(&[RouteKind::Filter, RouteKind::Join, RouteKind::Sum], |simulation| {
        simulation.insert(Parent, [1, 0, 1]);
        simulation.insert(Child, [1, 1, 0]);
        simulation.start_and_assert_converges();
        let write_count = simulation.server.write_count;
        simulation.start_and_assert_converges();
        simulation.resync(false);
        simulation.assert_converges();
        assert_eq!(simulation.server.write_count, write_count);
    });
}

#[test]
fn an_update_with_an_unchanged_output_writes_nothing() {
    for_each_seed(&[RouteKind::Projection], |simulation| {
        simulation.insert(Child, [1, 0, 0]);
        simulation.run_once_and_check_targets();
        simulation.update(Child, [1, 0, 1]);
        simulation.run_once_and_check_targets();
        assert_eq!(simulation.server.write_count, 1);
    });
}

#[test]
fn the_changes_to_one_row_in_one_batch_are_coalesced() {
    for_each_seed(&[RouteKind::Filter], |simulation| {
        simulation.insert(Child, [1, 0, 0]);
        simulation.run_once();
        for group in 1..=50 {
            simulation.update(Child, [1, group, 0]);
        }
        simulation.max_batch_size = 50;
        simulation.fills_batches = true;
        simulation.run_once_and_check_targets();
        assert_eq!((simulation.server.write_count, simulation.server.delete_count), (2, 0));
    });
}

#[test]
fn a_document_is_deleted_only_with_its_last_producer() {
    for_each_seed(&[RouteKind::SharedKey], |simulation| {
        simulation.insert(Child, [1, 10, 0]);
        simulation.run_once();
        simulation.insert(Child, [2, 10, 0]);
        simulation.run_once_and_check_targets();
        assert_eq!(simulation.get_document(RouteKind::SharedKey, "10"), Some(vec![2, 10, 0, 0]));

        simulation.update(Child, [2, 20, 0]);
        simulation.run_once_and_check_targets();
        assert_eq!(simulation.get_document(RouteKind::SharedKey, "10"), Some(vec![1, 10, 0, 0]));

        simulation.insert(Child, [3, 10, 0]);
        simulation.delete(Child, 1);
        simulation.delete(Child, 3);
        simulation.run_once_and_check_targets();
        assert_eq!(simulation.get_keys(RouteKind::SharedKey), ["20"]);
    });
}

#[test]
fn a_shared_document_is_kept_when_all_but_one_producer_are_deleted() {
    for_each_seed(&[RouteKind::SharedKey], |simulation| {
        simulation.run_once();
        (1..=20).for_each(|id| simulation.insert(Child, [id, 1, 0]));
        (1..20).for_each(|id| simulation.delete(Child, id));
        simulation.run_once_and_check_targets();
        assert_eq!(simulation.get_document(RouteKind::SharedKey, "1"), Some(vec![20, 1, 0, 0]));
        assert_eq!(simulation.server.delete_count, 0);
    });
}

#[test]
fn a_preexisting_document_is_deleted_when_its_untracked_row_changes() {
    for_each_seed(&[RouteKind::SharedKey], |simulation| {
        for key in ["10", "20", "foreign"] {
            let document = Document { body: vec![9], written_at: simulation.now };
            let address = DocumentAddress { key: key.to_owned(), part: None };
            simulation.server.get_or_create_target("SharedKey").documents.insert(address, document);
        }
        (1..=3).for_each(|id| simulation.insert(Child, [id, 10 * id, 0]));
        simulation.source_kind = SourceKind::DatabaseWithoutSnapshot;
        simulation.run_once();
        simulation.update(Child, [1, 40, 0]);
        simulation.delete(Child, 2);
        simulation.run_once();
        assert_eq!(simulation.get_keys(RouteKind::SharedKey), ["40", "foreign"]);
    });
}

#[test]
fn a_key_conflict_between_two_routes_parks_the_later_row() {
    for_each_seed(&[RouteKind::Filter, RouteKind::ParentCopy], |simulation| {
        simulation.insert(Child, [1, 0, 1]);
        simulation.run_once();
        simulation.insert(Parent, [1, 0, 2]);
        simulation.assert_run_is_incomplete("parent (id=1)");
        assert_eq!(simulation.get_document(RouteKind::Filter, "1"), Some(vec![1, 0, 1, 0]));

        simulation.delete(Child, 1);
        simulation.run_once();
        assert_eq!(simulation.get_document(RouteKind::Filter, "1"), Some(vec![1, 0, 2, 0]));
    });
}

#[test]
fn a_key_conflict_between_two_tables_of_a_pattern_parks_the_later_row() {
    for_each_seed(&[RouteKind::Pattern], |simulation| {
        simulation.insert(Parent, [1, 0, 1]);
        simulation.run_once();
        simulation.insert(Readings, [1, 0, 2]);
        simulation.assert_run_is_incomplete("parent (id=1) has the same key");
        assert_eq!(simulation.get_document(RouteKind::Pattern, "1"), Some(vec![1, 0, 1, 0]));

        simulation.delete(Parent, 1);
        simulation.run_once_and_check_targets();
    });
}

#[test]
fn a_paused_route_does_not_skip_the_delete_of_an_untracked_row() {
    for_each_seed(&[RouteKind::Filter], |simulation| {
        let document = Document { body: vec![1, 0, 0, 0], written_at: simulation.now };
        let address = DocumentAddress { key: "1".to_owned(), part: None };
        simulation.server.get_or_create_target("Filter").documents.insert(address, document);
        simulation.insert(Child, [1, 0, 0]);
        simulation.source_kind = SourceKind::DatabaseWithoutSnapshot;
        simulation.routes[0].defect = Defect::Faulty;
        simulation.limits.parked_rows = 0;
        simulation.run_once();
        simulation.insert(Child, [2, 0, POISON_VALUE]);
        simulation.delete(Child, 1);
        simulation.assert_run_is_incomplete("is paused");

        simulation.routes[0].defect = Defect::None;
        simulation.run_once_and_check_targets();
    });
}
