// Lets a reader type other prices and volumes on the first page, and works out the costs and the choice again.
// Python has done the statistics: analysis/money.py gives, for each pair of machines, the room by which one wins at
// equal prices. A price only moves that room. tests/report/test_prices.py holds the results against Python's.
(() => {
  const page = document.querySelector("[data-money]");
  const data = JSON.parse(page.dataset.money);
  const values = { ...data.values };
  const cells = new Map([...document.querySelectorAll("[data-cell]")].map((cell) => [cell.dataset.cell, cell]));
  const rendered = new Map([...cells].map(([key, cell]) => [key, cell.cloneNode(true)]));
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const price = (offer) => values[`price-${data.price_fields[offer.machine]}`] ?? NaN;
  const cost = (offer) => price(offer) * offer.hours_per_million;
  const margin = `${+(100 * data.margin).toPrecision(6)}%`;
  const name = (offer) => data.names[offer.machine];

  function number(value, digits = 3) {
    const decimals = Math.min(20, Math.max(0, digits - 1 - Math.floor(Math.log10(+value.toPrecision(digits)))));
    return value.toLocaleString("en-US", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
  }

  function besideMargin(ratio) {
    const agrees = (digits) =>
      [1 + data.margin, 1 / (1 + data.margin)].every(
        (bar) => (+ratio.toPrecision(digits) - bar) * (ratio - bar) > 1e-15,
      );
    return number(ratio, [3, 4, 5, 6].find(agrees) ?? 7);
  }

  function names(offers, lastWord) {
    const all = offers.map(name);
    const shown = all.length > 4 ? [...all.slice(0, 3), `${all.length - 3} more`] : all;
    return shown.length > 1 ? `${shown.slice(0, -1).join(", ")} ${lastWord} ${shown.at(-1)}` : shown[0];
  }

  // Returns the three cells of a question of cost, each as its lines and its note.
  function decide(market) {
    const pair = (one, other) => {
      const listed = one.rivalries[market.offers.indexOf(other)];
      const found = Object.fromEntries(data.rivalry_keys.map((key, at) => [key, listed[at]]));
      const moved = Math.log(price(other) / price(one));
      return {
        ...found,
        beats: found.beats + moved > 0,
        keepsUp: found.keeps_up + moved >= 0,
        isFarAhead: found.is_far_ahead + moved > 0,
      };
    };
    const source = market.is_screening ? ["from the screening"] : [];
    const open = (reason, who) => [
      ["Not yet shown"],
      [data.words[reason].replace("{who}", () => who), ...source].join("; "),
    ];
    if (market.blocked)
      return [[["No choice yet"]], [["–"]], [["Not yet shown"], [market.blocked, ...source].join("; ")]];
    const [top, ...rest] = market.offers.filter(price).sort((one, other) => cost(one) - cost(other));
    const unpriced = market.offers.filter((offer) => !price(offer));
    const needed = unpriced.filter((offer) => !offer.can_be_spared || !rest.length);
    if (needed.length) return [[["No choice yet"]], [["–"]], open("no price", names(needed, "and"))];
    const sure = (chosen, notes) => [
      ["Sure"],
      [...source, ...notes, ...(chosen.some((one) => one.is_unchecked) ? [data.words.unchecked] : [])].join("; "),
    ];
    if (!rest.length) return [[[name(top)], top.recipe], [["–"]], sure([top], ["its rivals are ruled out"])];

    const farBehind = rest.slice(data.most_leaders - 1).filter((other) => pair(top, other).isFarAhead);
    const rivals = rest.filter((other) => !farBehind.includes(other));
    const beaten = rivals.filter((other) => pair(top, other).beats);
    const close = rivals.filter((other) => !beaten.includes(other));
    // Cards of one model share a win over other hardware, without having to beat each other.
    const isTwin = (other) => pair(top, other).are_twins;
    const sharesWin = close.every(isTwin) && !beaten.every(isTwin);
    const isAsGood = (twin) =>
      (cost(twin) / cost(top)) * pair(top, twin).low <= 1 + data.margin &&
      beaten.every((other) => pair(twin, other).beats);
    const leaders = [top, ...(sharesWin ? close.filter(isAsGood) : close)];
    const unbeaten = sharesWin ? [] : close;
    const against = unbeaten[0] ?? beaten[0];
    const ratio = cost(against) / cost(top);
    const { low, high, are_two_cards: areTwoCards } = pair(top, against);
    const rival = rest.length > 1 ? ` over ${name(against)}` : "";
    const by = [[`${number(ratio)}×${rival}`], `${besideMargin(ratio * low)} to ${besideMargin(ratio * high)}`];
    const ahead = [[`${name(top)} is ahead`], top.recipe];

    const isSettled =
      sharesWin || leaders.every((one) => leaders.every((other) => one === other || pair(one, other).keepsUp));
    for (const one of isSettled ? leaders : [top]) {
      const doubt = [top, ...rivals].map((other) => other !== one && pair(one, other).doubt).find(Boolean);
      if (doubt) return [ahead, by, open(doubt, name(one))];
    }
    if (!isSettled) {
      const handicaps = unbeaten.map((other) => [pair(top, other).handicap, other]).filter(([reason]) => reason);
      const mostSlowed = [...leaders].sort((one, other) => other.slack - one.slack);
      const causes = [...handicaps, ...mostSlowed.flatMap((one) => one.slowed_by.map((reason) => [reason, one]))];
      const reason = causes[0]?.[0] ?? (leaders.some((one) => one.runs === 1) ? "one run" : "noise");
      if (!causes.length && ratio * low > 1 + data.margin) return [ahead, by, open("best run", margin)];
      if (!causes.length && ratio * low > 1) return [ahead, by, open("small lead", margin)];
      const concerned = causes.filter(([own]) => own === reason).map(([, offer]) => offer);
      return [ahead, by, open(reason, names(concerned, "and"))];
    }

    const leftOut = farBehind.filter((other) => !pair(top, other).beats);
    const notes = [];
    if (!unbeaten.length && areTwoCards && ratio < 1 + data.specimen_gap) notes.push(data.words.specimens);
    if (leftOut.length) notes.push(`leaves out ${names(leftOut, "and")}: far behind, and poorly measured`);
    if (unpriced.length) notes.push(`leaves out ${names(unpriced, "and")}, with no price`);
    const recipes = [...new Set(leaders.map((one) => one.recipe))].filter(Boolean).join(" or ");
    return [[[names(leaders, "or")], recipes], unbeaten.length ? [[`Within ${margin}`]] : by, sure(leaders, notes)];
  }

  // Returns a machine's cost, its break-even prices and its year.
  function machineCells(machine) {
    const images = {
      training_cost: values.trainings_per_year ? values.trainings_per_year * (data.images_per_training ?? NaN) : 0,
      inference_cost: values.images_per_year ?? 0,
    };
    const [costs, limits, purchases] = [[], [], []];
    let year = 0;
    let mayBeFaster = false;
    for (const { question, work, offers } of data.markets) {
      const own = offers.find((offer) => offer.machine === machine);
      if (images[question] !== 0) year += ((own ? cost(own) : NaN) * images[question]) / 1e6;
      if (!own) continue;
      if (price(own)) costs.push(`${number(cost(own))} ${work}`);
      const others = offers.filter((offer) => offer.seller !== own.seller);
      const cheapest = Math.min(...others.filter(price).map(cost));
      const [fastest] = others.sort((one, other) => one.hours_per_million - other.hours_per_million);
      mayBeFaster ||= own.may_be_faster && others.length > 0;
      const limit = cheapest / own.hours_per_million;
      if (isFinite(limit)) limits.push(`${number(limit)} ${work}`);
      else if (fastest)
        limits.push(
          `${number(fastest.hours_per_million / own.hours_per_million)}× the price of ${name(fastest)} ${work}`,
        );
      const purchase = (limit - own.running_usd) * own.hours_of_life;
      if (own.hours_of_life && isFinite(limit))
        purchases.push(`${purchase > 0 ? number(purchase) : "no price"} ${work}`);
    }
    const needsARun = Number.isNaN(images.training_cost) ? "trainings need a full run" : "";
    const notes = [
      purchases.length && `or to buy, under ${purchases.join(", ")}`,
      mayBeFaster && data.words.worth_more,
    ];
    return [[costs], [limits, notes.filter(Boolean).join("; ")], [year > 0 ? [number(year)] : [], needsARun]];
  }

  function show(key, lines, note) {
    const cell = cells.get(key);
    if (!cell) return;
    const shown = lines.length ? lines : ["–"];
    cell.replaceChildren(...shown.flatMap((line, at) => (at ? [make("br"), line] : [line])));
    if (note) cell.append(" ", make("small", { textContent: note }));
    cell.classList.toggle("changed", cell.textContent !== rendered.get(key).textContent);
  }

  function update() {
    for (const [key, cell] of cells) {
      cell.replaceChildren(...rendered.get(key).cloneNode(true).childNodes);
      cell.classList.remove("changed");
    }
    const changed = Object.keys(values).filter((key) => values[key] !== data.values[key]);
    const hasNewPrice = changed.some((key) => key.startsWith("price"));
    for (const part of page.querySelectorAll(".at-these-prices")) part.hidden = hasNewPrice;
    for (const market of data.markets.filter((one) => hasNewPrice && one.offers.length)) {
      decide(market).forEach((cell, column) => show(`${market.question}-${column}`, ...cell));
    }
    data.names.forEach(
      (_, at) => changed.length && machineCells(at).forEach((cell, column) => show(`machine-${at}-${column}`, ...cell)),
    );
    for (const row of page.querySelectorAll("[data-question]")) {
      row.classList.toggle("open", !row.lastElementChild.textContent.startsWith("Sure"));
    }
    const problems = inputs.filter((input) => input.validationMessage).map((input) => input.validationMessage);
    const remark = changed.length
      ? ["Changed by you: the marked figures follow, and the rest of the report does not."]
      : [];
    message.textContent = [...problems, ...remark].join(" ");
    reset.hidden = !message.textContent;
  }

  function read(input) {
    const text = input.value.trim();
    const isPrice = input.name.startsWith("price");
    const isNumber = /^(\d+\.?\d*|\.\d+|[1-9]\d{0,2}(,\d{3})+(\.\d*)?)(e[+-]?\d+)?$/i.test(text);
    const value = Number(text.replaceAll(",", ""));
    // 200.000 is 200 in one country, and 200,000 in the next.
    const isAmbiguous = !isPrice && /^[1-9]\d{0,2}\.\d{3}$/.test(text);
    const isGood = isNumber && !isAmbiguous && value <= 1e15 && (value >= 1e-9 || (value === 0 && !isPrice));
    const wanted = isPrice ? "a price above zero, such as 2.49" : "a count, such as 50 or 2,000,000";
    input.setCustomValidity(
      isGood || !text ? "" : `${input.ariaLabel}: type ${wanted}. Until then, the report's own figure holds.`,
    );
    const isOwn = isGood && text !== input.defaultValue;
    values[input.name] = isOwn ? value : text || isPrice ? data.values[input.name] : null;
    input.ariaInvalid = !input.validity.valid;
    input.classList.toggle("changed", values[input.name] !== data.values[input.name]);
  }

  const inputs = [...document.querySelectorAll("[data-field]")].map((field) => {
    const { field: key, label, value } = field.dataset;
    const input = make("input", {
      name: key,
      ariaLabel: label,
      defaultValue: value,
      placeholder: value,
      inputMode: "decimal",
      autocomplete: "off",
    });
    input.addEventListener("input", () => {
      for (const twin of inputs.filter((other) => other.name === key)) {
        if (twin !== input) twin.value = input.value;
        read(twin);
      }
      update();
    });
    field.replaceWith(input);
    return input;
  });
  const message = make("span", { role: "status" });
  const reset = make("button", { type: "button", textContent: "Reset", hidden: true });
  reset.addEventListener("click", () => {
    for (const input of inputs) {
      input.value = input.defaultValue;
      read(input);
    }
    update();
    inputs[0].focus();
  });
  page.querySelector(".typed").append(message, " ", reset);
  for (const part of document.querySelectorAll(".needs-script")) part.hidden = false;
})();
