-- Renames only. Migrations 0001 to 0005 use the previous names.
-- The index generations_by_mark keeps its name, which operators use in REINDEX commands.

DROP TYPE IF EXISTS efface.stored;
ALTER TYPE efface.chore RENAME TO task_kind;

ALTER TABLE efface.holdings RENAME TO slot_assignments;
ALTER TABLE efface.withheld RENAME TO held_items;
ALTER TABLE efface.losses RENAME TO lost_instances;
ALTER TABLE efface.tallies RENAME TO latency_histograms;
ALTER TABLE efface.tallied RENAME TO histogram_cursors;
ALTER TABLE efface.lost_marks RENAME TO lost_digests;
ALTER TABLE efface.unreached RENAME TO lost_disk_requests;
ALTER TABLE efface.mark_index RENAME TO lineage_index_stats;
ALTER TABLE efface.intake RENAME TO staged_rows;

ALTER TABLE efface.installation RENAME single TO singleton;
ALTER TABLE efface.installation RENAME verified_for TO verified_epoch;
ALTER TABLE efface.installation RENAME round TO scrub_epoch;
ALTER TABLE efface.installation RENAME round_opened_at TO scrub_epoch_opened_at;
ALTER TABLE efface.installation RENAME audit TO audit_number;
ALTER TABLE efface.installation RENAME repair_audit TO repair_audit_number;
ALTER TABLE efface.generations RENAME marks TO lineage_digests;
ALTER TABLE efface.generations RENAME own_marks TO own_digest_count;
ALTER TABLE efface.tombstones RENAME routine TO via_backlog;
ALTER TABLE efface.instances RENAME since TO joined_position;
ALTER TABLE efface.instances RENAME stamp TO change_sequence;
ALTER TABLE efface.instances RENAME woken_at TO notified_at;
ALTER TABLE efface.instances RENAME attempted_round TO attempted_epoch;
ALTER TABLE efface.instances RENAME rewritten_round TO rewritten_epoch;
ALTER TABLE efface.instances RENAME scrubbed_round TO scrubbed_epoch;
ALTER TABLE efface.instances RENAME residue_lasting TO is_residue_permanent;
ALTER TABLE efface.instances RENAME audit TO audit_number;
ALTER TABLE efface.slot_assignments RENAME since TO state_changed_at;
ALTER TABLE efface.slot_assignments RENAME queued_to TO queued_generation;
ALTER TABLE efface.slot_assignments RENAME dropped_for TO drop_epoch;
ALTER TABLE efface.requests RENAME round TO scrub_epoch;
ALTER TABLE efface.targets RENAME round TO scrub_epoch;
ALTER TABLE efface.backlog RENAME chore TO task;
ALTER TABLE efface.batches RENAME fed TO processed_count;
ALTER TABLE efface.batches RENAME fed_row TO processed_row;
ALTER TABLE efface.batches RENAME fed_at TO processed_at;
ALTER TABLE efface.batches RENAME awaited TO pending_position;
ALTER TABLE efface.lost_digests RENAME mark TO digest;
ALTER TABLE efface.lineage_index_stats RENAME single TO singleton;
ALTER TABLE efface.lineage_index_stats RENAME collected TO collected_count;

-- Renaming the index of a primary key or unique constraint also renames the constraint.
ALTER INDEX efface.holdings_pkey RENAME TO slot_assignments_pkey;
ALTER INDEX efface.withheld_pkey RENAME TO held_items_pkey;
ALTER INDEX efface.losses_pkey RENAME TO lost_instances_pkey;
ALTER INDEX efface.tallies_pkey RENAME TO latency_histograms_pkey;
ALTER INDEX efface.tallied_pkey RENAME TO histogram_cursors_pkey;
ALTER INDEX efface.lost_marks_pkey RENAME TO lost_digests_pkey;
ALTER INDEX efface.unreached_pkey RENAME TO lost_disk_requests_pkey;
ALTER INDEX efface.mark_index_pkey RENAME TO lineage_index_stats_pkey;
ALTER INDEX efface.intake_pkey RENAME TO staged_rows_pkey;
ALTER INDEX efface.one_record_a_key RENAME TO records_key_unique;
ALTER INDEX efface.one_entry_an_id RENAME TO ledger_id_unique;
ALTER INDEX efface.one_instance_a_name RENAME TO instances_name_unique;
ALTER INDEX efface.one_batch_an_id RENAME TO batches_id_unique;
ALTER INDEX efface.one_token_a_hash RENAME TO tokens_hash_unique;
ALTER INDEX efface.holdings_by_instance RENAME TO slot_assignments_by_instance;
ALTER INDEX efface.requests_awaiting_round RENAME TO requests_without_scrub_epoch;
ALTER INDEX efface.requests_in_round RENAME TO requests_by_scrub_epoch;
ALTER INDEX efface.targets_by_round RENAME TO targets_by_scrub_epoch;
ALTER INDEX efface.withheld_now RENAME TO held_items_by_generation;
ALTER INDEX efface.withheld_by_release RENAME TO held_items_by_release;
ALTER INDEX efface.outbox_in_turn RENAME TO outbox_by_priority;
ALTER INDEX efface.intake_by_due RENAME TO staged_rows_by_due;
ALTER INDEX efface.tallies_by_age RENAME TO latency_histograms_by_age;
ALTER INDEX efface.requests_once_held RENAME TO requests_with_held_items;
ALTER INDEX efface.ledger_of_tenant RENAME TO ledger_by_tenant;
ALTER INDEX efface.ledger_of_case RENAME TO ledger_by_case;
ALTER INDEX efface.fences_of_keys RENAME TO fences_by_parent;

ALTER TABLE efface.installation RENAME CONSTRAINT one_row TO single_row;
ALTER TABLE efface.lineage_index_stats RENAME CONSTRAINT one_row TO single_row;
ALTER TABLE efface.slot_assignments
    RENAME CONSTRAINT holdings_instance TO slot_assignments_instance_fkey;
