package lab

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// matrix is the answer at a glance: did the lock ever have two holders?
func (r *Results) matrix() string {
	return r.grid(func(c Cell, f fault) string {
		switch {
		case c.Doubled() > 0:
			return fmt.Sprintf("❌<br>%d/%d", c.Doubled(), len(c.Trials))
		case len(c.Trials) < c.Wanted:
			return "?"
		case c.stuck() > 0:
			return "💤"
		case c.promised(f):
			return "✅"
		}
		return "☑️"
	}) + "\n✅ one holder, as the set-up promises · ☑️ one holder, but no promise · " +
		"❌ two holders, in so many trials · 💤 one holder, then no lock at all · – does not apply · ? could not be injected\n" +
		"\n*Guard* is `restart_guard`, *fsync* is `appendfsync always` (Sentinel has it too), and *ack* is `min_replicas=1`.\n"
}

// durations has the median overlap where there was one, and else the median outage.
func (r *Results) durations() string {
	return r.grid(func(c Cell, _ fault) string {
		if c.Doubled() > 0 {
			return "**" + c.overlap() + "**"
		}
		return c.outage()
	})
}

func (r *Results) grid(show func(Cell, fault) string) string {
	rows := [][]string{{"Fault"}}
	for _, s := range setups {
		rows[0] = append(rows[0], s.title)
	}
	for _, f := range faults {
		row := []string{f.title}
		for _, s := range setups {
			switch c := r.Cells[key(s, f)]; {
			case f.meaningless(s) != "":
				row = append(row, "–")
			case len(c.Trials) == 0:
				row = append(row, "?")
			default:
				row = append(row, show(c, f))
			}
		}
		rows = append(rows, row)
	}
	return table(":-:", rows)
}

// money adds up all trials by what they did to each copy of the account.
func (r *Results) money() string {
	var one, two Cell
	for _, t := range r.all().Trials {
		if t.Events.overlap().length() > 0 {
			two.Trials = append(two.Trials, t)
		} else {
			one.Trials = append(one.Trials, t)
		}
	}
	rows := [][]string{{"Defence",
		fmt.Sprintf("Overdrawn, of %d trials with one holder", len(one.Trials)),
		fmt.Sprintf("Overdrawn, of %d trials with two", len(two.Trials))}}
	for _, d := range defences {
		rows = append(rows, []string{d.title, fmt.Sprint(one.Overdrawn(d.id)), fmt.Sprint(two.Overdrawn(d.id))})
	}
	return table("--:", rows)
}

func (r *Results) costs() string {
	rows := [][]string{{"Set-up", "Settings", "Processes", "`Lock`, median", "p99", "Declares"}}
	for _, s := range setups {
		c, measured := r.Costs[s.id]
		if !measured {
			continue
		}
		settings := "no persistence"
		if s.spec.Fsync {
			settings = "`appendfsync always`"
		} else if s.consensus() {
			settings = "syncs every write"
		}
		if s.param != "" {
			settings += ", `" + s.param + "`"
		}
		millis := func(micros int64) string { return fmt.Sprintf("%.2f ms", float64(micros)/1000) }
		rows = append(rows, []string{s.title, settings, fmt.Sprint(c.Servers + c.Sentinels),
			millis(c.MedianMicros), millis(c.P99Micros), strings.ReplaceAll(c.Declares, "|", ", ")})
	}
	return table("---", rows)
}

// run says where, when and how much the lab measured.
func (r *Results) run() string {
	dates := map[string]bool{}
	for _, c := range r.Cells {
		dates[c.Date] = true
	}
	all := r.all()
	return fmt.Sprintf("%d trials on %s (%s), with Redis %s, etcd %s and ZooKeeper %s. Attempts discarded: %d.",
		len(all.Trials), strings.Join(slices.Sorted(maps.Keys(dates)), ", "), r.Machine,
		r.Costs["redis"].Version, r.Costs["etcd"].Version, r.Costs["zookeeper"].Version, len(all.Discarded))
}

// details has every figure of every cell.
func (r *Results) details() string {
	var page strings.Builder
	for _, f := range faults {
		rows := [][]string{{"Set-up", "Two holders", "For", "Outage", "Longest outage", "Tokens rose"}}
		for _, d := range defences {
			rows[0] = append(rows[0], d.title)
		}
		var notes string
		for _, s := range setups {
			c := r.Cells[key(s, f)]
			for _, why := range c.Discarded {
				notes += fmt.Sprintf("- %s: an attempt was discarded: %s.\n", s.title, why)
			}
			if len(c.Trials) == 0 {
				notes += fmt.Sprintf("- %s was not measured: %s.\n", s.title, cmp.Or(f.meaningless(s), c.NotInjected, "it has no trials"))
				continue
			}
			of := func(n int) string { return fmt.Sprintf("%d/%d", n, len(c.Trials)) }
			longest := "for good"
			if c.stuck() == 0 {
				longest = seconds(slices.Max(c.sorted(history.outage)))
			}
			row := []string{s.title, of(c.Doubled()), c.overlap(), c.outage(), longest, of(len(c.Trials) - c.misordered())}
			for _, d := range defences {
				row = append(row, map[bool]string{true: "❌ "}[c.Overdrawn(d.id) > 0]+of(len(c.Trials)-c.Overdrawn(d.id)))
			}
			rows = append(rows, row)
		}
		fmt.Fprintf(&page, "\n## %s\n\n`-fault %s`\n\n%s\n%s", f.title, f.id, table("--:", rows), notes)
	}
	return page.String()
}

// all returns every trial as one cell.
func (r *Results) all() (all Cell) {
	for _, c := range r.Cells {
		all.Trials, all.Discarded = append(all.Trials, c.Trials...), append(all.Discarded, c.Discarded...)
	}
	return all
}

// sentence sums up a cell, for the progress log and for prose.
func (c Cell) sentence() string {
	switch {
	case len(c.Trials) == 0:
		return "not measured: " + cmp.Or(c.NotInjected, "no trials")
	case c.Doubled() > 0:
		return fmt.Sprintf("❌ two holders in %d of %d trials (%s)", c.Doubled(), len(c.Trials), c.overlap())
	}
	return fmt.Sprintf("one holder in %[1]d of %[1]d trials (outage: %s)", len(c.Trials), c.outage())
}

// overlap is the median of the trials that had one.
func (c Cell) overlap() string {
	doubled := c.Doubled()
	if doubled == 0 {
		return "–"
	}
	if 2*c.count(func(t Trial) bool { return t.Events.endless() }) > doubled {
		return "no end"
	}
	all := c.sorted(func(h history) time.Duration { return h.overlap().length() })
	return seconds(all[len(all)-doubled:][doubled/2])
}

func (c Cell) outage() string {
	if c.stuck() > 0 {
		return "for good"
	}
	return seconds(c.sorted(history.outage)[len(c.Trials)/2])
}

// seconds has no space before the unit, so that a narrow column cannot break there.
func seconds(d time.Duration) string {
	if d < 100*time.Millisecond {
		return "<0.1s"
	}
	return fmt.Sprintf("%.1fs", d.Seconds())
}

// table writes Markdown. The first row is the head, and the first column is on the left.
func table(align string, rows [][]string) string {
	var lines []string
	for _, row := range rows {
		lines = append(lines, "| "+strings.Join(row, " | ")+" |\n")
	}
	rule := "|---|" + strings.Repeat(align+"|", len(rows[0])-1) + "\n"
	return strings.Join(slices.Insert(lines, 1, rule), "")
}
