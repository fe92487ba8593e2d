"""The columns of `results` that are measured together. A check flags whole groups, and pooling averages by group."""

GROUPS = {
    "quality": "mean_iou pixel_accuracy precision recall f1 mean_iou_all f1_all iou",
    "throughput": "train_samples_per_s training_s epoch_s train_tflops training_usd_per_million card_hours",
    "target": "to_target_s to_target_samples cold_to_target_s to_target_usd",
    "step": "step_mean_ms step_min_ms step_max_ms matrix_tflops",
    "inference": "inference_samples_per_s test_samples_per_s inference_tflops inference_usd_per_million "
    "samples_per_s p50_ms p90_ms p99_ms",
    "latency": "latency_ms",
    "memory": "working_memory_gib peak_reserved_gib headroom_gib peak_allocated_gib average_allocated_gib "
    "warm_up_peak_gib train_peak_gib validation_peak_gib test_peak_gib inference_peak_gib",
    "energy": "energy_wh sample_energy_j power_w clock_mhz throttled_share",
    "warm_up": "warm_up_s first_epoch_s",
}
GROUP_OF = {column: group for group, columns in GROUPS.items() for column in columns.split()}
