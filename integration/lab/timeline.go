package lab

import (
	"cmp"
	_ "embed"
	"fmt"
	"html"
	"slices"
	"strings"
	"time"
)

// A picture is the timeline of a cell's median trial.
type picture struct{ cell, title, fault string }

var pictures = []picture{
	{"etcd/frozen", "etcd: the holder is frozen", "A freezes between its check and its write"},
	{"redis/restart", "One Redis: the server restarts empty", "Redis is killed and started"},
	{"sentinel/isolated", "Sentinel: the holder is isolated with the old master", "A and the master are cut off from the rest"},
	{"etcd/isolated", "etcd: the holder is isolated with the old leader", "A and the leader are cut off from the rest"},
	{"redlock-guard/clock", "RedLock + guard: held on three of five, one clock jumps", "The third node's clock jumps 30 s ahead"},
}

//go:embed timeline.css
var timelineCSS string

// The plot's edges, and the middle of each worker's lane.
const (
	left, right = 150.0, 740.0
	top, bottom = 66.0, 206.0
	laneA       = 112.0
	laneB       = 160.0
)

type canvas struct {
	strings.Builder
	shown span
}

func (p picture) draw(cell Cell) string {
	trials := slices.SortedStableFunc(slices.Values(cell.Trials), func(a, b Trial) int {
		return cmp.Or(cmp.Compare(a.Events.overlap().length(), b.Events.overlap().length()), cmp.Compare(a.Events.outage(), b.Events.outage()))
	})
	trial := trials[len(trials)/2]
	h := trial.Events
	c := &canvas{shown: span{min(h.belief("A").from, 0), max(h.belief("A").to, h.belief("B").to, time.Second) * 21 / 20}}

	fmt.Fprintf(c, `<svg xmlns="http://www.w3.org/2000/svg" width="840" height="300" viewBox="0 0 840 300" role="img">`+
		"\n<title>%s</title>\n<style>\n%s</style>\n", html.EscapeString(p.title), timelineCSS)
	c.rect("card", 0.5, 0.5, 839, 299)
	c.text("title", 20, 30, p.title)
	c.text("dim end", 820, 30, "bar: believes it holds · notch: renewal")
	for at := c.shown.from.Truncate(time.Second); at <= c.shown.to; at += time.Second {
		c.line("grid", c.x(at), top, bottom)
		c.text("dim middle", c.x(at), bottom+16, fmt.Sprintf("%.0f s", at.Seconds()))
	}
	c.line("fault", c.x(0), top-20, bottom)
	c.text("bold", c.x(0)+6, top-9, p.fault)

	if both := h.overlap(); both.length() > 0 {
		c.band("both", "bad", both, "two holders for "+seconds(both.length())+map[bool]string{true: ", until the lab stops them"}[h.endless()])
	} else {
		neither := span{h.belief("A").to, h.belief("B").from}
		c.band("neither", "dim", neither, "no holder for "+seconds(neither.length()))
	}
	c.lane(h, "A", laneA, -20)
	c.lane(h, "B", laneB, 29)

	c.text("bold", 20, 264, "Balance")
	c.text("dim", 20, 281, "100 before, 0 if right")
	for i, d := range []struct{ id, title string }{
		{lockAlone, "lock alone"}, {fencing, "with fencing"}, {sameKey, "with keys, same payment"}, {ownKey, "with keys, two payments"},
	} {
		x, verdict, class := []float64{170, 310, 450, 640}[i], "right", "good"
		if trial.Balances[d.id] < 0 {
			verdict, class = "overdrawn", "bad"
		}
		c.text("bold "+class, x, 264, fmt.Sprintf("%d, %s", trial.Balances[d.id], verdict))
		c.text("dim", x, 281, d.title)
	}
	return c.String() + "</svg>\n"
}

// lane draws one worker. Its write is labelled at dy from the lane.
func (c *canvas) lane(h history, who string, y, dy float64) {
	first, _ := h.find("A", granted)
	grant, _ := h.find(who, granted)
	c.text("bold", 20, y-2, "Worker "+who)
	c.text("dim", 20, y+13, strings.TrimSuffix(fmt.Sprintf("token n%+d", grant.Token-first.Token), "+0"))

	if ask, _ := h.find(who, asked); who == "B" {
		c.bar("waiting", span{ask.at(), grant.at()}, y, 1.5)
		if c.x(grant.at())-c.x(ask.at()) > 60 {
			c.text("dim", c.x(ask.at())+8, y-6, "waits")
		}
	}
	c.bar(strings.ToLower(who), h.belief(who), y, 11)
	if from, ok := h.find(who, frozen); ok {
		to, _ := h.find(who, thawed)
		c.bar("frozen", span{from.at(), to.at()}, y, 11)
		c.text("", c.x(from.at())+8, y+4, "frozen, past its last check")
	}
	for _, e := range h {
		if e.Who == who && e.What == renewed {
			c.line("renewal", c.x(e.at()), y-11, y+11)
		}
	}
	if h.has(who, told) {
		c.text("", c.x(h.belief(who).to)+11, y+4, "told: lost"+map[bool]string{false: ", so writes nothing"}[h.has(who, wrote)])
	}
	if write, ok := h.find(who, wrote); ok {
		x, label, class := c.x(write.at()), "debits 100", ""
		if slices.Contains(strings.Fields(write.Note), fencing) {
			label, class = "debits 100: fencing refuses it", "bold"
		}
		fmt.Fprintf(c, `<circle class="write" cx="%.1f" cy="%.1f" r="6"/>`+"\n", x, y)
		if x > right-100 {
			class += " end"
		}
		c.text(class, x, y+dy, label)
	}
}

// band shades a stretch of time across both lanes, and names it below the axis.
func (c *canvas) band(class, ink string, s span, label string) {
	c.rect(class, c.x(s.from), top, c.x(s.to)-c.x(s.from), bottom-top)
	c.text("middle bold "+ink, c.x((s.from+s.to)/2), bottom+33, label)
}

func (c *canvas) x(at time.Duration) float64 {
	return left + (right-left)*float64(at-c.shown.from)/float64(c.shown.length())
}

func (c *canvas) bar(class string, s span, y, half float64) {
	c.rect(class, c.x(s.from), y-half, max(c.x(s.to)-c.x(s.from), 2), 2*half)
}

func (c *canvas) rect(class string, x, y, width, height float64) {
	fmt.Fprintf(c, `<rect class=%q x="%.1f" y="%.1f" width="%.1f" height="%.1f" rx="3"/>`+"\n", class, x, y, width, height)
}

func (c *canvas) line(class string, x, from, to float64) {
	fmt.Fprintf(c, `<path class=%q d="M%.1f %.1fV%.1f"/>`+"\n", class, x, from, to)
}

func (c *canvas) text(class string, x, y float64, s string) {
	fmt.Fprintf(c, `<text class=%q x="%.1f" y="%.1f">%s</text>`+"\n", class, x, y, html.EscapeString(s))
}
