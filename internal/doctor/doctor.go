// Package doctor reads the settings of the servers behind a URL, and says which
// of them endanger a lock. It changes nothing.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dlock/dlock/backend"
)

// answerTime is what each server gets to answer.
const answerTime = 3 * time.Second

// Severity says how bad a finding is.
type Severity string

// The severities.
const (
	Danger  Severity = "danger"  // can yield two holders
	Warning Severity = "warning" // anything else worth fixing
)

// Finding is one problem, with all the servers that have it.
type Finding struct {
	// ID names the kind of problem, for scripts.
	ID       string   `json:"id"`
	Severity Severity `json:"severity"`
	Servers  []string `json:"servers"`
	Problem  string   `json:"problem"`
	Fix      string   `json:"fix"`
}

type exam struct {
	url      *backend.URL
	findings []Finding
}

// Examine returns the findings, dangers first. Granted is the TTL in force, or
// zero if the backend could not be opened.
func Examine(ctx context.Context, u *backend.URL, granted time.Duration) []Finding {
	e := &exam{url: u, findings: []Finding{}}
	asked, _ := u.Settings.Resolve("") // ParseURL has checked them
	switch u.Scheme {
	case "mem":
		e.add(Danger, "local", "The lock lives in one process, and excludes no other.", "Use the URL of a server.", u.String())
	case "etcd":
		e.etcd(ctx)
		e.clamped(asked.TTL, granted, "Ask for whole seconds, and for at least 1.5 times etcd's --election-timeout.")
	case "zookeeper", "zk":
		e.clamped(asked.TTL, granted, "Ask for a ttl from minSessionTimeout to maxSessionTimeout (2 to 20 ticks by default), or change those in zoo.cfg.")
	case "redis", "rediss", "redis+sentinel", "redis+cluster", "redlock":
		e.redis(ctx, asked.TTL)
	}
	slices.SortStableFunc(e.findings, func(a, b Finding) int { return cmp.Compare(a.Severity, b.Severity) })
	return e.findings
}

func (e *exam) add(severity Severity, id, problem, fix string, servers ...string) {
	i := slices.IndexFunc(e.findings, func(f Finding) bool { return f.ID == id && f.Problem == problem })
	if i < 0 {
		i, e.findings = len(e.findings), append(e.findings, Finding{ID: id, Severity: severity, Problem: problem, Fix: fix})
	}
	e.findings[i].Servers = append(e.findings[i].Servers, servers...)
}

// unchecked keeps a check that could not be made from passing for one that did.
func (e *exam) unchecked(what string, err error, servers ...string) {
	e.add(Warning, "unchecked", fmt.Sprintf("Could not read %s: %s.", what, strings.TrimRight(err.Error(), ". ")),
		"If the server is down, start it. If it refused, run doctor as a user who may ask.", servers...)
}

func (e *exam) clamped(asked, granted time.Duration, fix string) {
	if granted == 0 || granted == asked {
		return
	}
	effect := "a crashed holder keeps its lock for longer"
	if granted < asked {
		effect = "a shorter outage costs a holder its lock"
	}
	e.add(Warning, "ttl-clamped", fmt.Sprintf("The server granted a TTL of %v, not %v, so %s.", granted, asked, effect), fix, e.url.Hosts...)
}

// askAll asks the servers at once, and returns the answers that came, in order.
func askAll[T any](ctx context.Context, e *exam, what string, addrs []string, ask func(context.Context, string) (T, error)) (answers []T) {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	all, errs := make([]T, len(addrs)), make([]error, len(addrs))
	var asking sync.WaitGroup
	for i, addr := range addrs {
		asking.Go(func() { all[i], errs[i] = ask(ctx, addr) })
	}
	asking.Wait()
	for i, err := range errs {
		if err != nil {
			e.unchecked(what, err, addrs[i])
		} else {
			answers = append(answers, all[i])
		}
	}
	return answers
}
