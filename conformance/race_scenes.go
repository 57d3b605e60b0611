package conformance

import "github.com/dlock/dlock/backend"

// After each scene, the ledger checks that every ticket is where it should be.

var enqueueScenes = []scene{
	{"two writers ask for a free name", func(r *race) {
		r.overlap(r.ticket(r.slow, backend.Write).enqueue, func() { r.join(r.other, backend.Write) })
	}},
	{"a try, while a reader comes", func(r *race) {
		r.overlap(r.ticket(r.slow, backend.Write).try, func() { r.join(r.other, backend.Read) })
	}},
	{"a reader tries, while another comes", func(r *race) {
		reader := r.ticket(r.slow, backend.Read)
		if r.overlap(reader.try, func() { r.join(r.other, backend.Read) }); reader.token == 0 {
			reader.failf("was refused with no rival: a conflict between writes is not a busy lock")
		}
	}},
	// The name looks as it did before, but a token that was drawn early is now too low.
	{"a writer asks, while another comes and goes", func(r *race) {
		r.overlap(r.ticket(r.slow, backend.Write).enqueue, func() { r.join(r.other, backend.Write).remove() })
	}},
	{"a reader asks, while a writer follows the last reader", func(r *race) {
		last := r.hold(r.other, backend.Read)
		r.overlap(r.ticket(r.slow, backend.Read).enqueue, func() {
			last.remove()
			r.join(r.other, backend.Write)
		})
	}},
	{"a writer asks, while the holder leaves", func(r *race) {
		holder, newcomer := r.hold(r.other, backend.Write), r.ticket(r.slow, backend.Write)
		r.overlap(newcomer.enqueue, holder.remove)
		newcomer.awaitGrant()
	}},
}

var renewScenes = []scene{
	{"a writer renews, while another queues", func(r *race) {
		r.overlap(r.hold(r.slow, backend.Write).renew, func() { r.join(r.other, backend.Write) })
	}},
	{"a reader renews, while one reader leaves and another comes", func(r *race) {
		leaver := r.hold(r.other, backend.Read)
		r.overlap(r.hold(r.slow, backend.Read).renew, func() {
			leaver.remove()
			r.join(r.other, backend.Read)
		})
	}},
	{"a waiter renews, while the holder leaves", func(r *race) {
		holder, waiter := r.hold(r.other, backend.Write), r.join(r.slow, backend.Write)
		r.overlap(waiter.renew, holder.remove)
		waiter.awaitGrant()
	}},
}

var removeScenes = []scene{
	{"the last reader leaves, while another comes", func(r *race) {
		r.overlap(r.hold(r.slow, backend.Read).remove, func() { r.join(r.other, backend.Read) })
	}},
	{"the holder leaves, while a writer queues", func(r *race) {
		var newcomer *entry
		r.overlap(r.hold(r.slow, backend.Write).remove, func() { newcomer = r.join(r.other, backend.Write) })
		newcomer.awaitGrant()
	}},
	{"the holder leaves, while a waiter renews", func(r *race) {
		holder, waiter := r.hold(r.slow, backend.Write), r.join(r.other, backend.Write)
		r.overlap(holder.remove, waiter.renew)
		waiter.awaitGrant()
	}},
	// Each may see the other still there, and wake nobody.
	{"two readers leave together", func(r *race) {
		first, second := r.hold(r.slow, backend.Read), r.hold(r.other, backend.Read)
		woken := r.e.spawn(r.join(r.other, backend.Write).awaitGrant)
		r.overlap(first.remove, second.remove)
		<-woken
	}},
	{"a waiter gives up, while the lock changes hands", func(r *race) {
		holder := r.hold(r.other, backend.Write)
		r.overlap(r.join(r.slow, backend.Write).remove, func() {
			holder.remove()
			r.join(r.other, backend.Write)
		})
	}},
}

var waitScenes = []scene{
	// The release falls between a look at the queue and the start of a watch.
	{"a waiter starts to wait, while the holder leaves", func(r *race) {
		holder, waiter := r.hold(r.other, backend.Write), r.join(r.slow, backend.Write)
		r.overlapWith(r.slow.proxy.HoldRequests(r.skip), settle, waiter.awaitGrant, holder.remove)
		r.caught = r.caught && r.skip < 4 // any later one is a poll or a heartbeat
	}},
}

// A call that dlock gave up on can still be running when the next one starts.
var ownScenes = []scene{
	{"a holder renews, while it leaves and a writer comes", func(r *race) {
		holder := r.hold(r.slow, backend.Write)
		r.overtake(holder.renew, func() {
			holder.remove()
			r.join(r.other, backend.Write)
		})
	}},
	{"a holder leaves, while its retry gets through and a writer comes", func(r *race) {
		holder := r.hold(r.slow, backend.Write)
		r.overtake(holder.remove, func() {
			holder.remove()
			r.join(r.other, backend.Write)
		})
	}},
}

var permitScenes = []scene{
	{"two ask for the last permit", func(r *race) {
		r.hold(r.other, backend.Permit)
		r.overlap(r.ticket(r.slow, backend.Permit).enqueue, func() { r.join(r.other, backend.Permit) })
	}},
}

var downgradeScenes = []scene{
	{"a writer downgrades, while a reader queues", func(r *race) {
		var reader *entry
		r.overlap(r.hold(r.slow, backend.Write).downgrade, func() { reader = r.join(r.other, backend.Read) })
		reader.awaitGrant()
	}},
	{"a waiting reader renews, while the writer downgrades", func(r *race) {
		holder, reader := r.hold(r.other, backend.Write), r.join(r.slow, backend.Read)
		r.overlap(reader.renew, holder.downgrade)
		reader.awaitGrant()
	}},
}
