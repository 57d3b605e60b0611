package lab

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// faultPage has every figure of one row, and the timeline of each cell.
func (r *Results) faultPage(f *fault) string {
	var page strings.Builder
	fmt.Fprintf(&page, "# %s\n\n%s The lease is %v.\n\nProof that the fault took effect: %s\n\n", f.title, f.how, f.leases(), f.proof)
	fmt.Fprintf(&page, "```sh\nmake lab FAULT=%s SETUP=%s\n```\n\n", f.id, f.control)
	page.WriteString("Each heading below is a `SETUP`, and each timeline is its worst trial. [The method](../README.md#reading-a-timeline) has the key.\n")
	for _, c := range columns {
		if f.meaningless(c) != "" {
			continue
		}
		cell := r.Cells[key(c, f)]
		fmt.Fprintf(&page, "\n## %s\n\n**%s**: %s.", c.id, c.title, cell.sentence())
		if t := cell.Total(); t.Trials > 0 {
			fmt.Fprintf(&page, " Injections: %d. A kept its lock in %d trials.", len(cell.Injections), t.Kept)
			if c.probed() {
				fmt.Fprintf(&page, " Longest gap: %s.", t.gap())
			}
			for _, d := range slices.Sorted(maps.Keys(t.PaidTwice)) {
				fmt.Fprintf(&page, " Paid twice under `%s`: %d.", d, t.PaidTwice[d])
			}
			fmt.Fprintf(&page, "\n\n```\n%s```", cell.strip(c.probed()))
		}
		page.WriteString("\n")
		for _, why := range cell.Discarded {
			fmt.Fprintf(&page, "\nDiscarded: `%s`\n", strings.ReplaceAll(why, "`", "'"))
		}
	}
	return page.String()
}

// strip draws the cell's timeline in text, which needs no file of its own.
func (c Cell) strip(probed bool) string {
	const width = 72
	h := c.Timeline
	gap := span{time.Duration(c.Gap[0]) * time.Millisecond, time.Duration(c.Gap[1]) * time.Millisecond}
	shown := span{-2 * time.Second, max(h[len(h)-1].At, gap.to, time.Second)}
	tick := (shown.length()/width + 50*time.Millisecond).Truncate(50 * time.Millisecond)
	x := func(at time.Duration) int { return int((max(at, shown.from) - shown.from) / tick) }

	var lines []string
	lane := func(label string, draw func(fill func(span, rune))) {
		cells := slices.Repeat([]rune{' '}, width+4)
		draw(func(s span, r rune) {
			for i := x(s.from); i <= x(s.to); i++ {
				cells[i] = r
			}
		})
		lines = append(lines, strings.TrimRight(fmt.Sprintf("%-5s%s", label, string(cells)), " ")+"\n")
	}
	lane("", func(fill func(span, rune)) {
		for at := time.Duration(0); at <= shown.to; at += (10*tick + time.Second).Truncate(time.Second) {
			for i, r := range fmt.Sprintf("|%.0fs", at.Seconds()) {
				fill(span{at + time.Duration(i)*tick, at + time.Duration(i)*tick}, r)
			}
		}
	})
	for _, who := range []string{"A", "B"} {
		lane(who, func(fill func(span, rune)) {
			if wait, ok := h.wait(who, shown.to); ok {
				fill(wait, '.')
			}
			if h.has(who, granted) {
				fill(h.belief(who), '=')
			}
			if pause, ok := h.pause(who); ok {
				fill(pause, '~')
			}
			for _, mark := range []struct {
				what action
				r    rune
			}{{told, '!'}, {wrote, '$'}, {killed, 'x'}, {replayed, 'r'}} {
				if e, ok := h.find(who, mark.what); ok {
					fill(span{e.At, e.At}, mark.r)
				}
			}
		})
	}
	if h.doubled() {
		lane("both", func(fill func(span, rune)) { fill(h.overlap(), '#') })
	}
	if probed && gap.length() > 3*probeEvery {
		lane("gap", func(fill func(span, rune)) { fill(gap, '-') })
	}
	return strings.Join(lines, "")
}

// wait runs from who's request to its answer, or to end.
func (h history) wait(who string, end time.Duration) (span, bool) {
	ask, ok := h.find(who, asked)
	if answer, answered := h.find(who, granted, replayed); answered {
		end = answer.At
	}
	return span{ask.At, end}, ok
}

func (h history) pause(who string) (span, bool) {
	from, _ := h.find(who, frozen)
	to, ok := h.find(who, thawed)
	return span{from.At, to.At}, ok
}
