"""The promises that are tested on a device's first use."""

CONTRACT_CASES = (
    "upload_writes_its_region_alone/size=4099,offset=3",
    "download_reads_its_region_alone/size=4099,offset=3",
    "copy_moves_its_region_alone/size=4099,source=3,target=6",
    "copies_take_effect_in_order/size=1048576",
    "sequence_of_copies/steps=300",
    "buffer_that_claims_zeros_holds_them/size=4096",
    "rebound_executable_follows_its_regions/size=24",
    "pinned_memory_holds_its_bytes/size=4099",
    "async_copies_keep_queue_order/size=4099,offset=5",
    "synchronize_ends_queued_copies",
    "event_frees_the_source_of_an_upload/size=65536",
    "event_completes_a_download/size=65536",
    "replay_equals_one_node_at_a_time/size=256",
)
"""What every graph relies on, whatever its nodes."""
PEER_CASES = ("peer_copy_moves_its_region_alone/size=4099,offset=3", "wait_holds_work_until_a_peer_is_done")
