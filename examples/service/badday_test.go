//go:build unix

package main

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/dlock/dlock"
	"github.com/dlock/dlock/integration/testbed"
)

// The service runs as a process, on three etcd members with passwords and TLS.
// Customers send every charge several times, all day. One charge is kept waiting at
// the bank from morning to night, so its two locks must last through every step.
func TestABadDay(t *testing.T) {
	etcd := testbed.Run(t, testbed.Spec{Kind: testbed.Etcd, Nodes: 3, Password: true, TLS: true})
	d := newDay(t)
	passwordFile := filepath.Join(t.TempDir(), "password")
	d.must(os.WriteFile(passwordFile, []byte(testbed.Password+"\n"), 0o600))
	url := strings.Replace(etcd.URL("ttl=9s", "require=consensus", "password_file="+passwordFile), ":"+testbed.Password, "", 1)

	d.step("it starts before the store")
	for _, n := range etcd.Nodes {
		d.must(n.Kill(d.ctx))
	}
	d.start(url)
	stopCustomers := d.startCustomers()
	d.awaitReady(false)
	d.awaitMetric("dlock_retries_total", above(0))
	if n := d.bank.charges(); n != 0 {
		t.Fatalf("with no store, the bank made %d charges", n)
	}

	d.step("it turns ready")
	for _, n := range etcd.Nodes {
		d.must(n.Start(d.ctx))
	}
	d.awaitReady(true)
	slow := make(chan int, 1)
	go func() { slow <- d.post(slowUser, "all-day") }()
	d.await("the slow charge is at the bank", d.bank.slowArrived.Load)
	d.wantBusiness()

	d.step("the store has a new password before the service does")
	_, err := etcd.Nodes[0].Exec(d.ctx, "sh", "-c", `echo "$0" | "$@"`, newPassword, "etcdctl", "--endpoints=https://"+etcd.Nodes[0].Announced,
		"--cacert=ca.pem", "--cert=server.pem", "--key=server.pem", "--user=root:"+testbed.Password,
		"user", "passwd", testbed.Username, "--interactive=false")
	d.must(err)
	d.awaitReady(false)
	d.must(os.WriteFile(passwordFile, []byte(newPassword+"\r\n"), 0o600))
	d.wantBusiness()

	d.step("every certificate is replaced, under a new authority")
	dials := d.metric("service_dials_total")
	d.must(etcd.RotateCertificates(d.ctx))
	d.wantBusiness()
	d.awaitMetric("service_dials_total", above(dials))

	d.step("the leader dies")
	leader, err := etcd.Leader(d.ctx)
	d.must(err)
	// A service that talks to a follower may not notice, so that one is next.
	dials = d.metric("service_dials_total")
	for _, member := range append([]*testbed.Node{leader}, etcd.Nodes...) {
		d.must(member.Kill(d.ctx))
		if d.wantBusiness(); d.metric("service_dials_total") > dials {
			break
		}
		d.must(member.Start(d.ctx))
	}
	d.awaitMetric("service_dials_total", above(dials))

	d.step("it gets SIGTERM")
	stopCustomers()
	d.must(d.process.Process.Signal(syscall.SIGTERM))
	d.awaitReady(false)
	d.awaitMetric("dlock_holders", func(n float64) bool { return n == 2 }) // the slow charge's key and account
	validity := d.metric("dlock_validity_least_seconds")
	d.await("they are renewed once more", func() bool {
		last := validity
		validity = d.metric("dlock_validity_least_seconds")
		return validity > last
	})
	d.wantNoLoss()
	d.bank.finishSlow()
	if status := <-slow; status != http.StatusCreated {
		t.Errorf("the slow charge got %d", status)
	}
	if err := d.wait(); err != nil {
		t.Errorf("the service ended with %v", err)
	}

	d.bank.audit(t, d.paid())
	for _, secret := range []string{testbed.Password, newPassword} {
		if strings.Contains(d.log.String(), secret) {
			t.Error("a password is in the log")
		}
	}
	client, err := dlock.Open(d.ctx, url)
	d.must(err)
	for name, err := range client.Names(d.ctx) {
		t.Errorf("the lock %q (%v) was left behind", name, err)
	}
	d.must(client.Close())
}

const newPassword = "another-secret"

// wantBusiness waits until the service is ready, keeps its holds and has made new
// charges, as its metrics and the bank both say.
func (d *day) wantBusiness() {
	d.Helper()
	d.awaitReady(true)
	charges, holds := d.bank.charges(), d.metric("dlock_hold_duration_seconds_count")
	d.await("customers are served", func() bool { return d.bank.charges() > charges+customers })
	d.awaitMetric("dlock_hold_duration_seconds_count", above(holds))
	d.awaitMetric("dlock_holders", above(1))
	d.awaitMetric("dlock_validity_least_seconds", above(0))
	d.wantNoLoss()
}

func (d *day) wantNoLoss() {
	d.Helper()
	if losses := d.metric("dlock_losses_total"); losses != 0 {
		d.Fatalf("%v holds were lost", losses)
	}
}
