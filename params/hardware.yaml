# Vendor peaks and prices. Edit it, or name your own copy as `hardware_table`.
#
# match:        a card applies when every word of one of these texts is in the name that the device reports.
#               The first card that matches wins. A card with no entry gets no peak check and no cost.
# peak_tflops:  dense (no sparsity). Data-centre cards: vendors' figures as collected in
#               github.com/stas00/ml-engineering, August 2026. T4: third-party listings. Where a precision
#               has no figure, the card's highest peak serves as the bound.
# usd_per_hour: for one card. These are list prices from third parties, unconfirmed and soon old. Put in what
#               you would pay. No Gaudi price could be confirmed, so none is given.
format: 1
cards:
  - name: NVIDIA H200 NVL   # listed so that it does not take the SXM card's figures
    match: [H200 NVL]
  - name: NVIDIA H200 SXM
    match: [H200]
    peak_tflops: {fp32: 67, tf32: 494.5, bf16: 989, fp16: 989}
    usd_per_hour: 4.22
    price_date: "2026"
    price_source: spheron.network
  - name: NVIDIA H100 SXM
    match: [H100 HBM3, H100 SXM, H100 SXM5]
    peak_tflops: {fp32: 67, tf32: 494.5, bf16: 989, fp16: 989}
    usd_per_hour: 3.78
    price_date: 2026-05-07
    price_source: Lambda, as listed by techbytes.app
  - name: NVIDIA A100 80GB
    match: [A100 80GB]
    peak_tflops: {fp32: 19.5, tf32: 156, bf16: 312, fp16: 312}
    usd_per_hour: 2.50
    price_date: 2026-05-07
    price_source: Modal, as listed by techbytes.app
  - name: NVIDIA A100
    match: [A100]
    peak_tflops: {fp32: 19.5, tf32: 156, bf16: 312, fp16: 312}
  - name: NVIDIA T4
    match: [T4]
    peak_tflops: {fp32: 8.1, fp16: 65}
    usd_per_hour: 0.59
    price_date: 2026-05-07
    price_source: Modal, as listed by techbytes.app
  - name: Intel Gaudi 3
    match: [GAUDI3, Gaudi 3]
    peak_tflops: {fp32: 229, tf32: 459, bf16: 1677}
  - name: Intel Gaudi 2
    match: [GAUDI2, Gaudi 2, HL-225]
    peak_tflops: {bf16: 432}
