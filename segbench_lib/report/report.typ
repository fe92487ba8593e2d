#let soft = rgb("#57606a")
#let flag = rgb("#a13c00")
#let sans = "DejaVu Sans"

#set page(paper: "a4", margin: (x: 1.9cm, y: 1.7cm), numbering: "1 / 1")
#set text(font: ("Libertinus Serif", sans), size: 10.5pt, lang: "en", ligatures: false)
#show heading: set text(font: sans)
#show heading.where(level: 1): set text(size: 12.5pt)
#show heading.where(level: 1): set block(above: 1.8em, below: 0.9em)
#show heading.where(level: 2): set text(size: 10pt)

#let report-title(body) = block(below: 0.8em, text(font: sans, size: 17pt, weight: "bold", body))
#let byline(body) = block(text(font: sans, size: 8pt, fill: soft, body))
#let flagged(body) = text(fill: flag, style: "italic", body)
#let caption(body) = text(font: sans, size: 7.8pt, fill: soft, body)
#let contents() = block(breakable: false, outline(depth: 1))

// It gets a sheet to itself. If long names make it too tall, it is set on a wider one and scaled down.
#let first-page(body) = {
  layout(sheet => {
    let sized(share) = block(width: sheet.width / share, body)
    let share = (1, 0.92, 0.84, 0.76, 0.68, 0.6, 0.5).find(share => measure(sized(share)).height * share <= sheet.height)
    if share in (1, none) { body } else { scale(share * 100%, origin: top + left, reflow: true, box(sized(share))) }
  })
  pagebreak(weak: true)
}

#let panel(colour, tint, items) = block(
  width: 100%, inset: 8pt, fill: tint, stroke: (left: 2.5pt + colour),
  items.pos().map(item => block(spacing: 0.9em, item)).join(),
)
#show raw.where(block: false): set text(size: 8.5pt)
#let verdict(..items) = panel(rgb("#0a5ba8"), rgb("#f3f7fb"), items)
#let caution(..items) = text(size: 9.5pt, panel(flag, rgb("#fdf6ef"), items))

// Panels stand two abreast. Only a figure that is too tall for a page may break.
#let captioned-figure(title, ..panels) = layout(page => {
  let one = panels.pos().len() == 1
  let rows = panels.pos().chunks(2).map(row => grid(columns: if one { (55%,) } else { (1fr, 1fr) }, gutter: 4pt, align: horizon, ..row))
  // The last row stays with the caption.
  let body = rows.enumerate().map(((at, row)) => block(sticky: at == rows.len() - 1, spacing: 4pt, width: 100%, align(center, row))).join()
  block(breakable: measure(body, width: page.width).height > 14cm, above: 1.2em, below: 1.2em)[#body #caption(title)]
})
// Few rows can still be taller than a page. Measuring takes time, which a long table is spared.
#let captioned-table(title, rows: 0, body) = block(above: 1.4em, below: 1.4em, layout(page => {
  block(breakable: rows > 24 or measure(body, width: page.width).height > 12cm)[
    #block(sticky: true, below: 0.6em, caption(title))
    #body
  ]
}))

// Widths are in characters. The type shrinks only if the columns' least widths would not fit the page.
#let fitted-table(least, wanted, sides, head, cells, most: 7.6pt) = layout(page => {
  let size = calc.min(most, page.width / least.sum() / 0.64)
  let spare = page.width / size / 0.64 - least.sum()
  let grant = calc.min(1, spare / calc.max(1, wanted.sum() - least.sum()))
  set text(font: sans, size: size)
  show table.cell.where(y: 0): set text(weight: "bold", size: 0.9em)
  set table.cell(breakable: false)
  table(
    columns: least.zip(wanted).map(((low, high)) => (low + grant * (high - low)) * 1fr),
    align: sides,
    inset: (x: 0.55em, y: 3.2pt),
    stroke: none,
    fill: (_, row) => if row > 0 and calc.even(row) { rgb("#f3f5f7") },
    table.hline(stroke: 0.8pt),
    table.header(..head, table.hline(stroke: 0.4pt)),
    ..cells,
    table.hline(stroke: 0.8pt),
  )
})
