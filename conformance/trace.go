package conformance

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dlock/dlock/backend"
)

const (
	traceLength  = 40 // events
	traceTickets = 4  // shown of one call
)

// A trace keeps a case's last calls to the backend, and the faults between them,
// in the order in which they began.
type trace struct {
	mu     sync.Mutex
	events []*event
}

// An event is a call, or a note. It is put into words only if the case fails.
type event struct {
	client int
	began  time.Time
	text   string // the method, or the note

	tickets  []backend.Ticket // nil for a note
	more     int              // tickets that are left out
	returned time.Time
	states   []backend.State
	err      error
}

func (tr *trace) add(ev *event) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	ev.began = time.Now()
	tr.events = append(tr.events[max(0, len(tr.events)+1-traceLength):], ev)
}

func (tr *trace) note(client int, text string) { tr.add(&event{client: client, text: text}) }

// call records the start of c, and returns the function that records its end.
// Renewals of nothing are left out: they would crowd out the rest.
func (tr *trace) call(client int, c call) func([]backend.State, error) {
	shown := min(len(c.tickets), traceTickets)
	ev := &event{client: client, text: c.method, tickets: c.tickets[:shown], more: len(c.tickets) - shown}
	if shown > 0 {
		tr.add(ev)
	}
	return func(states []backend.State, err error) {
		tr.mu.Lock()
		defer tr.mu.Unlock()
		ev.returned, ev.states, ev.err = time.Now(), slices.Clone(states[:min(len(states), shown)]), err
	}
}

// format gives one line for each event, with times counted from start.
func (tr *trace) format(start time.Time) string {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	if len(tr.events) == 0 {
		return ""
	}
	var b strings.Builder
	b.WriteString("the last calls to the backend:\n")
	for _, ev := range tr.events {
		fmt.Fprintf(&b, "%8.3fs client %d %s", ev.began.Sub(start).Seconds(), ev.client, ev.text)
		if ev.tickets != nil {
			fmt.Fprintf(&b, "(%s) %s", ev.arguments(), ev.result(start))
		}
		b.WriteByte('\n')
	}
	return b.String()
}

func (ev *event) arguments() string {
	var words []string
	for _, t := range ev.tickets {
		words = append(words, describe(t))
	}
	if ev.more > 0 {
		words = append(words, fmt.Sprintf("%d more", ev.more))
	}
	return strings.Join(words, ", ")
}

func describe(t backend.Ticket) string { return fmt.Sprintf("%s %.6s of %.32q", t.Mode, t.ID, t.Name) }

func (ev *event) result(start time.Time) string {
	if ev.returned.IsZero() {
		return "has not returned"
	}
	var words []string
	for _, s := range ev.states {
		if s == (backend.State{}) && ev.err != nil {
			continue
		}
		word := statusNames[s.Status]
		if s.Token != 0 {
			word += fmt.Sprintf(" token %d", s.Token)
		}
		if !s.Until.IsZero() {
			word += fmt.Sprintf(" until %.3fs", s.Until.Sub(start).Seconds())
		}
		words = append(words, word)
	}
	if ev.err != nil {
		words = append(words, "error: "+ev.err.Error())
	}
	return fmt.Sprintf("= %s, after %v", strings.Join(words, ", "), ev.returned.Sub(ev.began).Round(10*time.Microsecond))
}
